import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests import tiny

ROOT = Path(__file__).parents[1]


@tiny.on_cpu_only
def test_a_wheel_runs_outside_the_checkout_with_the_cpu_kernels(parrot, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "specjax", source / "specjax")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
    shutil.unpack_archive(next(source.glob("dist/*.whl")), site, "zip")

    for data in ("study/report.html", "inputs/prompts/tasks.jsonl"):
        assert (site / "specjax" / data).exists()
    script = (
        "import specjax.cli.main as cli, specjax.kernels.cpu.build as build;"
        f"cli.main(['generate', 'a', '--max-new-tokens', '2', '--target', {str(parrot)!r}]);"
        "print(build.SOURCES, bool(build.load()))"
    )
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
    printed = subprocess.check_output([sys.executable, "-c", script], **options)
    assert printed == f"Hi\n{site / 'specjax' / 'kernels' / 'cpu'} True\n"
