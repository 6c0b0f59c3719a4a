"""The Python in the README, the docs and the notebook runs, with a tiny model in place of the real ones."""

import json
import re
from pathlib import Path

import pytest

import specjax
from tests import tiny

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", ["README.md", "docs/extending.md", "notebooks/first_steps.ipynb"])
def test_the_example_runs(name, parrot, monkeypatch, capsys):
    text = (ROOT / name).read_text()
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    if name.endswith(".ipynb"):
        blocks = [
            "".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"
        ]
    load = specjax.load
    monkeypatch.setattr(specjax, "load", lambda *names, **options: load(*names, **options, mesh={}))
    monkeypatch.chdir((ROOT / name).parent)
    exec(re.sub(r"HuggingFaceTB/[\w.-]+", str(parrot), "\n".join(blocks)), {})
    assert tiny.PARROT_SAYS in capsys.readouterr().out
