"""The Python in the README, the docs and the notebooks runs, with a tiny model in place of the real ones."""

import ast
import json
import re
from pathlib import Path

import numpy as np
import pytest

import specjax
from tests import tiny

ROOT = Path(__file__).parents[1]
SMALL = {"target": "toy:target", "draft": "toy:draft", "mesh": {}, "max_new_tokens": 16, "rounds": 100}
SMALL |= {"points": [(0.6, 2)], "losses": ["lk"], "steps": 2, "tested": 4, "gamma": 4}


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "docs/extending.md",
        "notebooks/first_steps.ipynb",
        pytest.param("docs/rollouts.md", marks=pytest.mark.exhaustive),
    ],
)
def test_the_example_runs(name, parrot, monkeypatch, capsys):
    text = (ROOT / name).read_text()
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    if name.endswith(".ipynb"):
        blocks = ["".join(cell["source"]) for cell in code_cells(ROOT / name)]
    load = specjax.load
    monkeypatch.setattr(specjax, "load", lambda *names, **options: load(*names, **options, mesh={}))
    monkeypatch.chdir((ROOT / name).parent)
    source, names = re.sub(r"HuggingFaceTB/[\w.-]+", str(parrot), "\n".join(blocks)), {}
    exec(source, names)
    assert tiny.PARROT_SAYS in capsys.readouterr().out
    if name == "docs/extending.md":
        assert set(re.findall(r"\bspecjax\.(\w+)", source)) <= set(specjax.__all__)
        assert not re.search(r"\._[a-z]|from specjax", source)
        text = [1, 2, 3, 1, 2, *names["own"].tokens]
        logits = names["Network"]().apply(names["Small"]().params, np.array([text]))
        assert logits[0, 4:-1].argmax(-1).tolist() == text[5:] and names["own"].stats.accepted


def code_cells(path):
    return [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]


SLOW_NOTEBOOKS = [pytest.param(x, marks=pytest.mark.exhaustive) for x in ("own_drafter", "distillation")]


@pytest.mark.parametrize(
    "name", ["five_stages", "theory", "sweep", "block_drafts", "rollouts", *SLOW_NOTEBOOKS]
)
def test_the_notebook_runs_at_small_size_and_is_stored_with_its_outputs(name, monkeypatch, small_tables):
    cells, names, shown = code_cells(ROOT / "notebooks" / f"{name}.ipynb"), {}, []
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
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
