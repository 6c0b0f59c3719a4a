"""Writes the finished draft: weights, config, tokenizer and model card."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from specjax.distill.folders import write_folder
from specjax.distill.results import DRAFT, FLAT_DRAFT, Distillation
from specjax.distill.students.base import Arrays, CardHeader, Trainable
from specjax.distill.students.protocol import signature
from specjax.distill.students.registry import FROM_SCRATCH
from specjax.models.checkpoints.hub import public_name
from specjax.utils.errors import harmless

log = logging.getLogger(__name__)

# Where configs that are handed on from a checkpoint say what they were loaded from.
_PATH_KEY = re.compile(r"(path|_file|_dir)$")
_FILE_KEYS = "data.prompts", "data.given", "eval.prompts"


def write_draft(student: Trainable, weights: Arrays, finished: Distillation) -> None:
    # Some kinds have a second layout, for SGLang. The draft comes last, as it marks the export as done.
    if hasattr(student, "flat_files") and (flat := student.flat_files(weights)):
        card = model_card(finished, student.card._replace(library="sglang"))
        write_files(finished.folder / FLAT_DRAFT, flat | {"README.md": card})
    write_files(finished.draft, student.files(weights) | {"README.md": model_card(finished, student.card)})


def write_files(path: Path, contents: dict[str, str | bytes]) -> None:
    for name in [name for name in contents if name.endswith("config.json")]:
        try:
            contents[name] = json.dumps(_without_paths(json.loads(contents.pop(name))), indent=1) + "\n"
        except ValueError:  # some trainer's own file, which lay beside the student
            log.warning("%s is not JSON, and is left out of the draft", name)
    write_folder(path, contents)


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


def model_card(finished: Distillation, card: CardHeader) -> str:
    config, results, table = finished.manifest["config"], finished.results or {}, finished.table_as_text()
    counts, target = results["data"], _short(config["target"])
    file = {key: _plain(Path(config[key] or "").name) for key in _FILE_KEYS}
    prompts = file["data.prompts"] or "the target, which wrote them"
    sources = {who: f"answers by the {who}, to prompts from {prompts}" for who in ("target", "student")}
    sources["given"] = f"examples from {file['data.given']}"
    data = [f"{counts[source]:,} {what}" for source, what in sources.items() if counts[source]]
    parts = finished.manifest.get("parts", {})
    own = {role: _plain(signature(_without_paths(part))) for role, part in parts.items()}
    start = own.get("student", "scratch" if config["student"] in FROM_SCRATCH else _short(config["student"]))
    start += f" (layers {', '.join(map(str, config['layers']))})" if config["layers"] else ""
    loss = own.get("loss") or _plain(config["train.loss"])
    tested = file["eval.prompts"] or "the same source"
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
        *["- Loading: this folder holds no code; give it to the student's `load`"] * ("student" in own),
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
