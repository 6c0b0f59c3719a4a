"""Writes the finished draft: weights, config, tokenizer and model card."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from specjax.distill.results import DRAFT, FLAT_DRAFT, Distillation
from specjax.distill.students.base import Arrays, Card, Trainable
from specjax.distill.students.protocol import signature
from specjax.distill.students.registry import FROM_SCRATCH
from specjax.models.checkpoints.hub import public_name
from specjax.runs.folders import written_whole
from specjax.utils import files
from specjax.utils.text import harmless

log = logging.getLogger(__name__)

# Where configs that are handed on from a checkpoint say what they were loaded from.
_PATH_KEY = re.compile(r"(path|_file|_dir)$")


def write_draft(student: Trainable, weights: Arrays, finished: Distillation) -> None:
    # Some kinds have a second layout, for SGLang. The draft comes last, as it marks the export as done.
    if hasattr(student, "flat_files") and (flat := student.flat_files(weights)):
        card = model_card(finished, student.card._replace(library="sglang"))
        _write_folder(finished.folder / FLAT_DRAFT, flat | {"README.md": card})
    _write_folder(finished.draft, student.files(weights) | {"README.md": model_card(finished, student.card)})


def _write_folder(path: Path, contents: dict[str, str | bytes]) -> None:
    with written_whole(path) as folder:
        for name, content in contents.items():
            (folder / name).parent.mkdir(exist_ok=True)
            if name.endswith("config.json"):
                try:
                    content = json.dumps(_without_paths(json.loads(content)), indent=1) + "\n"
                except ValueError:  # some trainer's own file, which lay beside the student
                    log.warning("%s is not JSON, and is left out of the draft", name)
                    continue
            files.write_atomically(folder / name, content)


def _without_paths(value: Any, key: str = "") -> Any:
    """A token or a template may start with a slash too, so a path is known by its key, or by being there."""
    if isinstance(value, dict):
        return {name: _without_paths(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_without_paths(each, key) for each in value]
    if not isinstance(value, str) or not value:
        return value
    is_there = os.path.isabs(value) and re.search(r"\w/\w", value) and os.path.exists(value)
    return public_name(value) if is_there or _PATH_KEY.search(key) else value


def _plain(text: object) -> str:
    """So that neither Markdown nor HTML acts on it."""
    return re.sub(r"([\\`*_\[\]<>|&~#$])", r"\\\1", harmless(" ".join(str(text).split())))


def _short(name: str) -> str:
    """A card is published, and a path on its author's machine should not be."""
    path = Path(name)
    return _plain("/".join(path.parts[-2:]) if path.name in (DRAFT, FLAT_DRAFT) else public_name(name))


def model_card(finished: Distillation, card: Card) -> str:
    config, results, table = finished.manifest["config"], finished.results or {}, finished.table_as_text()
    counts, target = results["data"], _short(config["target"])
    prompts = (
        _plain(Path(config["data.prompts"]).name)
        if config["data.prompts"]
        else "the target, which wrote them"
    )
    data = [
        f"{counts[source]:,} answers by the {source}, to prompts from {prompts}"
        for source in ("target", "student")
        if counts[source]
    ]
    data += (
        [f"{counts['given']:,} examples from {_plain(Path(config['data.given']).name)}"]
        if counts["given"]
        else []
    )
    own = {
        role: _plain(signature(_without_paths(part)))
        for role, part in finished.manifest.get("parts", {}).items()
    }
    start = own.get("student") or (
        "scratch" if config["student"] in FROM_SCRATCH else _short(config["student"])
    )
    start += f" (layers {', '.join(map(str, config['layers']))})" if config["layers"] else ""
    loss = own.get("loss") or _plain(config["train.loss"])
    tested = _plain(Path(config["eval.prompts"]).name) if config["eval.prompts"] else "the same source"
    rows = [list(table.columns), ["---"] * table.shape[1], *table.to_numpy().tolist()]
    lines = [
        "---",
        f"library_name: {card.library}",
        f"tags: [{', '.join(['speculative-decoding', 'specjax', *card.tags])}]",
        "---",
        f"# {card.title} for {target}",
        "",
        f"Distilled with specjax from {start}. It is for speculative decoding with that target alone.",
        "",
        f"- Target: {target}, revision {_plain(finished.manifest['revisions']['target'])}",
        f"- Data: {'; '.join(data)}",
        f"- Training: the {loss} loss. This is step {results['best_step']:,} of "
        f"{results['steps']:,}, the best on held-out prompts",
        *[f"- Extended after step {step:,}" for step in finished.manifest.get("extended", [])],
        *(
            ["- Loading: this folder holds no code; give it to the student's `load`"]
            if "student" in own
            else []
        ),
        "",
        "## Measured gain",
        "",
        f"On prompts from {tested} that played no part in training or in choosing the step, with "
        f"{config['eval.gamma']} drafts a round, at temperature {config['eval.temperature']:g}. "
        "Intervals are paired, over prompts.",
        "",
        *(f"| {' | '.join(map(_plain, row))} |" for row in rows),
        "",
        _plain(finished.verdict()),
    ]
    return "\n".join(lines) + "\n"
