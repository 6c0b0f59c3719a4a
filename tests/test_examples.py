"""The examples in the manual and the notebooks run, with a tiny model in place of the real ones."""

import ast
import functools
import io
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import specjax
from specjax import study
from specjax.cli.main import _parse, main
from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
EXTENDING = "docs/guides/extending.md"
QUICK = ["README.md", EXTENDING, "notebooks/first_steps.ipynb"]
# tests/study/test_ablations.py and tests/distill/test_own_parts.py run these pages' Python.
ELSEWHERE = ["docs/guides/experiments.md", "docs/guides/distillation.md"]
HUB_ID = r"(HuggingFaceTB|meta-llama)/[\w.-]+"
SMALL = {"target": "toy:target", "draft": "toy:draft", "mesh": {}, "max_new_tokens": 16, "rounds": 100}
SMALL |= {"points": [(0.6, 2)], "losses": ["lk"], "steps": 2, "tested": 4, "gamma": 4}
SMALL_FLAGS = {
    "generate": "--mesh model=1",
    "chat": "--mesh model=1",
    "check": "--mesh model=1 --gamma 2 --seconds 1",
    "audit": "--mesh model=1 --gamma 2 --tokens 32",
    "run": "--config.mesh=model=1 --config.temperature=0",
    "distill": "--config.mesh=model=1 --config.train.steps=2 --config.data.count=8 --config.eval.held_out=2",
}
# These need the network or a chip's compiler, so they are only parsed here. Each has tests of its own.
NOT_RUN = r"configs/(eagle|deepspec)|^(plan|bench)"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page, program):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [words[1:] for line in lines if (words := shlex.split(line, comments=True))[:1] == [program]]


def runnable(page):
    return [words for words in commands(page, "specjax") if not re.search(NOT_RUN, " ".join(words))]


SLOW = [page for page in PAGES if blocks(page, "python") and page not in QUICK + ELSEWHERE]


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in SLOW)])
def test_the_example_runs(name, parrot, talker, monkeypatch, capsys):
    model = talker if name.endswith("papers.md") else parrot  # its prompts need a long context
    is_notebook = name.endswith(".ipynb")
    code = (
        ["".join(cell["source"]) for cell in code_cells(ROOT / name)]
        if is_notebook
        else blocks(name, "python")
    )
    monkeypatch.setattr(specjax, "load", functools.partial(specjax.load, mesh={}))
    monkeypatch.setattr(study, "replay", functools.partial(study.replay, mesh={}), False)
    monkeypatch.chdir(ROOT / "notebooks" if is_notebook else ROOT)
    source, names = re.sub(HUB_ID, str(model), "\n".join(code)), {}
    exec(source, names)
    printed = capsys.readouterr().out
    if name.endswith("structured-output.md"):
        assert names["answer"].text in ("Yes", "No") and names["person"].text.startswith('{"name":')
    elif name.endswith("papers.md"):
        assert "translation" in printed and len(names["found"].tokens)
    else:
        assert tiny.PARROT_SAYS in printed
    if name.endswith("generation.md"):
        assert len(names["paris"]) == len(" Paris")
    if name == EXTENDING:
        assert set(re.findall(r"\bspecjax\.(\w+)", source)) <= set(specjax.__all__)
        assert not re.search(r"\._[a-z]|from specjax", source)
        text = [1, 2, 3, 1, 2, *names["own"].tokens]
        logits = names["Network"]().apply(names["Small"]().params, np.array([text]))
        assert logits[0, 4:-1].argmax(-1).tolist() == text[5:] and names["own"].stats.accepted


def test_every_command_in_the_manual_parses_and_names_what_exists():
    for page in PAGES:
        assert set(re.findall(r"^```(\w+)", (ROOT / page).read_text(), re.MULTILINE)) <= {"python", "sh"}
        for words in commands(page, "specjax"):
            config = getattr(_parse(words), "config", None)
            assert config is None or (ROOT / config.partition(":")[0]).is_file()
        for (target,) in commands(page, "make"):
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        for module in re.findall(r"python -m ((?:experiments|specjax)\.\w+)", (ROOT / page).read_text()):
            assert (ROOT / f"{module.replace('.', '/')}.py").is_file()


@pytest.mark.exhaustive
@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)])
def test_the_commands_run(page, parrot, tmp_path, monkeypatch, small_tables):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    Path("configs").symlink_to(ROOT / "configs")
    Path("mine.py").write_text("\n".join(blocks(EXTENDING, "python")[0].splitlines()[:-3]))
    for command, *words in runnable(page):
        small = SMALL_FLAGS.get(command, "").split()
        target = ["--target", str(parrot)] * ("--mesh" in small and "--target" not in words)
        assert main([command, *(re.sub(HUB_ID, str(parrot), word) for word in words), *small, *target]) == 0


def code_cells(path):
    """But for the one that sets up a hosted machine."""
    cells = json.loads(path.read_text())["cells"]
    return [x for x in cells if x["cell_type"] == "code" and "setup" not in x["metadata"].get("tags", ())]


SLOW_NOTEBOOKS = [pytest.param(x, marks=pytest.mark.exhaustive) for x in ("own_drafter", "distillation")]


@pytest.mark.parametrize(
    "name", ["five_stages", "theory", "sweep", "block_drafts", "rollouts", *SLOW_NOTEBOOKS]
)
def test_the_notebook_runs_at_small_size_and_is_stored_with_its_outputs(name, monkeypatch, small_tables):
    cells, names, shown = code_cells(ROOT / "notebooks" / f"{name}.ipynb"), {}, []
    assert set(np.diff([cell["execution_count"] for cell in cells])) == {1}
    monkeypatch.chdir(ROOT / "notebooks")
    for cell in cells:
        *statements, last = ast.parse("".join(cell["source"])).body
        is_shown = any(output["output_type"] == "execute_result" for output in cell["outputs"])
        exec(compile(ast.Module(statements + [last] * (not is_shown), []), name, "exec"), names)
        if is_shown:
            value = eval(compile(ast.Expression(last.value), name, "eval"), names)
            shown.append(value._repr_png_() if hasattr(value, "_repr_png_") else repr(value))
        if "parameters" in cell["metadata"].get("tags", ()):
            names["SETTINGS"] |= {key: value for key, value in SMALL.items() if key in names["SETTINGS"]}
    assert len(shown) >= 3 and all(shown)
