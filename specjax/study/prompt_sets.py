"""Chooses an experiment's prompts from a file, and sets some aside for confirmation."""

import itertools
import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specjax.inputs.prompt_files import FilePrompt, read_prompts
from specjax.study.cells import CONFIRMATION, SELECTION
from specjax.study.config import Experiment
from specjax.utils.errors import SpecjaxError, suggestion
from specjax.utils.files import digest
from specjax.utils.user_code import locate

log = logging.getLogger(__name__)

BUILT_IN = {f"builtin:{path.stem}": path for path in sorted(Path(__file__).parent.glob("prompts/*.jsonl"))}


@dataclass(frozen=True)
class Conversation:
    prompt_id: int  # counts the file's prompts from 1
    category: str
    split: str
    turns: list[Any]  # a prompt, and then the user's later messages

    def prompt_after(self, answers: list[str]) -> Any:
        """The prompt of the turn that follows these answers."""
        if not answers:
            return self.turns[0]
        chat = [{"role": "user", "content": self.turns[0]}]
        for answer, question in zip(answers, self.turns[1:], strict=False):
            chat += [{"role": "assistant", "content": answer}, {"role": "user", "content": question}]
        return chat


def choose_conversations(experiment: Experiment) -> list[Conversation]:
    """The categories take turns, so that any stretch of the list is a fair mix."""
    name, rename, wanted = (experiment[key] for key in ("prompts", "rename", "categories"))
    groups = by_category(name, experiment.folder, rename, wanted)
    held_out: set[str] = set()
    for category, rows in groups.items():
        if experiment.thresholds.are_stated:
            rows = _distinct(rows)
        groups[category] = rows = evenly_spaced(rows, experiment["per_category"])
        # By content, so that a prompt and its duplicates fall on one side.
        distinct = sorted({digest(row.prompt) for _, row in rows})
        held_out.update(distinct[: round(len(distinct) * experiment.thresholds.confirmation)])

    columns = [
        [
            Conversation(
                number,
                category,
                CONFIRMATION if digest(row.prompt) in held_out else SELECTION,
                [row.prompt, *row.follow_ups][: experiment["turns"]],
            )
            for number, row in rows
        ]
        for category, rows in groups.items()
    ]
    chosen = [each for mixed in itertools.zip_longest(*columns) for each in mixed if each]
    if experiment.thresholds.confirmation and len({each.split for each in chosen}) < 2:
        raise SpecjaxError(
            "verdict.confirmation leaves one split with no prompts; use more in each category (per_category)"
        )
    return chosen


def _distinct(rows: list[tuple[int, FilePrompt]]) -> list[tuple[int, FilePrompt]]:
    """A verdict's intervals would take copies for fresh evidence."""
    first: dict[str, tuple[int, FilePrompt]] = {}
    for number, row in rows:
        first.setdefault(digest([row.prompt, row.follow_ups]), (number, row))
    if len(first) < len(rows):
        log.warning("Leaving out %d repeated prompt(s)", len(rows) - len(first))
    return list(first.values())


def evenly_spaced(rows: list[Any], most: int | None) -> list[Any]:
    count = min(most or len(rows), len(rows))
    return [rows[len(rows) * i // count] for i in range(count)]


def by_category(
    name: str, beside: Path, rename: dict[str, str], categories: list[str] | None = None
) -> dict[str, list[tuple[int, FilePrompt]]]:
    """A file's prompts, with their numbers."""
    if name.startswith("builtin:") and name not in BUILT_IN:
        raise SpecjaxError(f"there is no prompt set {name!r}; {suggestion(name, BUILT_IN)}")
    groups, unused = defaultdict(list), set(rename)
    for number, row in enumerate(read_prompts(BUILT_IN.get(name) or locate(name, beside)), 1):
        category = row.category or "uncategorised"
        groups[rename.get(category, category)].append((number, row))
        unused.discard(category)
    if unused:
        log.warning("%r has no category %r to rename", name, min(unused))
    for wanted in categories or ():
        if wanted not in groups:
            raise SpecjaxError(f"{name!r} has no category {wanted!r}; {suggestion(wanted, groups):.300}")
    return {category: groups[category] for category in categories or groups}
