"""What a run's manifest says about its inputs."""

from typing import Any

from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.runs import parts
from specjax.study.bench import Bench
from specjax.study.cells import PART_KEYS, PLAIN
from specjax.utils.files import Json, digest


def inputs(bench: Bench) -> Json:
    """A run resumes only if none of this has changed."""
    experiment = bench.experiment
    targets = {cell.labels(["target"]): bench.target(cell) for cell in experiment.cells}.values()
    hashes = [x.tokenizer and digest([x.tokenizer.get_vocab(), x.tokenizer.chat_template]) for x in targets]
    prompts = [each.identity for chosen in bench.prompt_sets.values() for each in chosen]
    return {
        "config": experiment.resolved,
        "swept": experiment.swept,
        "parts": {key: found for key in PART_KEYS if (found := _described(experiment.values[key]))},
        "revisions": _revisions(bench),
        "tokenizer_hash": hashes if hashes[1:] else hashes[0],
        "prompts_hash": digest(prompts),
    }


def _described(named: dict[Any, Any]) -> Json:
    """What a name does not say already."""
    return {
        name: {"kind": str(part), "settings": {}} if isinstance(part, str | int) else parts.describe(part)
        for name, part in named.items()
        if part != name
    }


def _revisions(bench: Bench) -> dict[str, str]:
    """Of each checkpoint and each part of the user's, by name."""
    values, found = bench.experiment.values, dict[tuple[str, Any], Any]()
    for cell in bench.experiment.cells:
        names = {"target": next(iter(values["target"])), "policy": PLAIN} | cell.columns
        opened = {"target": bench.target(cell), "draft": bench.setup(cell).draft}
        for key in PART_KEYS:
            part = values[key].get(names[key], PLAIN)
            if not isinstance(part, str | int):
                found[key, names[key]] = part
                if key == "draft" and isinstance(opened[key], Checkpoint):  # which the part wraps
                    found[key, f"inside {names[key]}"] = opened[key]
            elif key in opened and part != "lookup":
                found[key, names[key]] = opened[key]
    revisions: dict[str, str] = {}
    for (key, name), part in found.items():
        revision = parts.revision(part)
        revisions[name if revisions.get(name, revision) == revision else f"{key} {name}"] = revision
    return revisions
