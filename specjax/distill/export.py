"""Writes the finished draft: weights, config, tokenizer and model card."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from specjax.distill.config import NEW_HEAD
from specjax.distill.results import DRAFT, Distillation
from specjax.distill.students.eagle import Arrays, HeadStudent, Student
from specjax.utils import files


def write_draft(student: Student, weights: Arrays, finished: Distillation) -> None:
    """The folder appears whole or not at all."""
    is_head = isinstance(student, HeadStudent)
    tensors = {name: np.ascontiguousarray(weight) for name, weight in student.exported(weights).items()}
    contents: dict[str, str | bytes] = {
        **({} if is_head else student.setup.draft.companion_files()),
        "config.json": json.dumps(student.raw, indent=1) + "\n",
        "model.safetensors": save(tensors, {"format": "pt"}),
        "README.md": model_card(finished, is_head),
    }
    partial = finished.folder / ".draft.partial"
    with files.explained_writing(finished.draft):
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            for name, content in contents.items():
                files.write_atomically(partial / name, content)
            shutil.rmtree(finished.draft, ignore_errors=True)  # from a run that was killed before its results
            partial.rename(finished.draft)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _plain(text: object) -> str:
    """So that neither Markdown nor HTML acts on it."""
    return re.sub(r"([\\`*_\[\]<>|&~#$])", r"\\\1", " ".join(str(text).split()))


def _short(name: str) -> str:
    """A card is published, and a path on its author's machine should not be."""
    path = Path(name)
    if not path.expanduser().exists() and not name.startswith(("/", "~")):
        return _plain(name)
    return _plain("/".join(path.parts[-2:]) if path.name == DRAFT else path.name)


def model_card(finished: Distillation, is_head: bool) -> str:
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
    start = "a new head" if config["student"] == NEW_HEAD else _short(config["student"])
    start += f" (layers {', '.join(map(str, config['layers']))})" if config["layers"] else ""
    tested = _plain(Path(config["eval.prompts"]).name) if config["eval.prompts"] else "the same source"
    rows = [list(table.columns), ["---"] * table.shape[1], *table.to_numpy().tolist()]
    lines = [
        "---",
        f"library_name: {'speculators' if is_head else 'transformers'}",
        f"tags: [speculative-decoding, specjax{', eagle3' * is_head}]",
        "---",
        f"# {'An EAGLE-3 head' if is_head else 'A draft model'} for {target}",
        "",
        f"Distilled with specjax from {start}. It is for speculative decoding with that target alone.",
        "",
        f"- Target: {target}, revision {_plain(finished.manifest['revisions']['target'])}",
        f"- Data: {'; '.join(data)}",
        f"- Training: the {_plain(config['train.loss'])} loss. This is step {results['best_step']:,} of "
        f"{results['steps']:,}, the best on held-out prompts",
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
