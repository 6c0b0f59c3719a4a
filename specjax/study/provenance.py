"""What a run's manifest says about its inputs."""

from typing import Any

from specjax.api.generation_configs import options_of
from specjax.engine.thoughts import marks_after
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.runs import parts
from specjax.study.bench import Bench
from specjax.study.cells import COPYING, FOLLOWS, PART_KEYS, PLAIN, SEPARATES
from specjax.utils.files import Json, digest


def inputs(bench: Bench) -> Json:
    """A run resumes only if none of this has changed."""
    experiment = bench.experiment
    targets = {cell.labels(["target"]): bench.target(cell) for cell in experiment.cells}.values()
    hashes = [x.tokenizer and digest([x.tokenizer.get_vocab(), x.tokenizer.chat_template]) for x in targets]
    prompts = [each.identity for chosen in bench.prompt_sets.values() for each in chosen]
    named = _named_parts(bench)
    used = [*named.values(), *experiment.processors]
    first_turns = [each.turns[0] for chosen in bench.prompt_sets.values() for each in chosen]
    templates = [x.tokenizer and x.tokenizer.chat_template for x in targets]
    # Where they make no difference, a run from before there were these keys is the same run.
    follows = experiment[FOLLOWS] and any(
        options_of(x.generation_config, x.end_tokens, False)["logit_bias"] for x in targets
    )
    separates = experiment[SEPARATES] and any(
        x.tokenizer and marks_after([], x.tokenizer, True) for x in targets
    )
    return {
        "config": experiment.resolved | {FOLLOWS: follows, SEPARATES: separates},
        "swept": experiment.swept,
        "parts": {key: found for key in PART_KEYS if (found := _described(experiment.values[key]))},
        "revisions": _revisions(named),
        "dependencies": digest([parts.dependencies(x, experiment.score) for x in used]),
        "tokenizer_hash": hashes if hashes[1:] else hashes[0],
        "prompts_hash": digest(prompts),
        "fields_hash": digest(parts.rendered_fields(first_turns, templates)),
    }


def checkpoints(bench: Bench) -> list[Checkpoint]:
    return [part for part in _named_parts(bench).values() if isinstance(part, Checkpoint)]


def _described(named: dict[Any, Any]) -> Json:
    """What a name does not say already."""
    return {
        name: {"kind": str(part), "settings": {}} if isinstance(part, str | int) else parts.describe(part)
        for name, part in named.items()
        if part != name
    }


def _named_parts(bench: Bench) -> dict[tuple[str, Any], Any]:
    """Each checkpoint and each part of the user's, by key and name."""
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
            elif key in opened and part not in COPYING:
                found[key, names[key]] = opened[key]
    return found


def _revisions(named: dict[tuple[str, Any], Any]) -> dict[str, str]:
    revisions: dict[str, str] = {}
    for (key, name), part in named.items():
        revision = parts.revision(part)
        revisions[name if revisions.get(name, revision) == revision else f"{key} {name}"] = revision
    return revisions
