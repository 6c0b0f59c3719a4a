"""Chooses an experiment's prompts from a file, and sets some aside for confirmation."""

import itertools
import logging
from dataclasses import dataclass
from typing import Any

from specjax.inputs.messages import essence, messages_of, with_messages
from specjax.inputs.prompt_files import FilePrompt, by_category, evenly_spaced
from specjax.study.cells import CONFIRMATION, PROMPT_KEYS, SELECTION, Cell
from specjax.study.config import Experiment
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json, digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Conversation:
    prompt_id: int  # counts the file's prompts from 1
    category: str
    split: str
    turns: list[Any]  # a prompt, and then the user's later messages
    answer: Any = None  # to the record's last turn
    is_whole: bool = True  # does it have that turn?

    @property
    def identity(self) -> Json:
        """What decoding depends on."""
        turns = [essence(self.turns[0]), *self.turns[1:]]
        return {"prompt_id": self.prompt_id, "category": self.category, "split": self.split, "turns": turns}

    @property
    def is_scored(self) -> bool:
        return self.answer is not None and self.is_whole

    def prompt_after(self, answers: list[Json]) -> Any:
        """The prompt of the turn that follows these answers, which are messages."""
        if not answers:
            return self.turns[0]
        chat = list(messages_of(self.turns[0]))
        for answer, question in zip(answers, self.turns[1:], strict=False):
            chat += [answer, {"role": "user", "content": question}]
        return with_messages(self.turns[0], chat)


def choose_conversations(experiment: Experiment, cell: Cell) -> list[Conversation]:
    """The categories take turns, so that any stretch of the list is a fair mix."""
    name, wanted, rename, most, turns = (experiment.value(cell, key) for key in PROMPT_KEYS)
    groups = by_category(name, experiment.read_prompts(name, rename, wanted), rename, wanted)
    held_out: set[str] = set()
    for category, rows in groups.items():
        if experiment.thresholds.are_stated:
            rows = _distinct(rows)
        groups[category] = rows = evenly_spaced(rows, most)
        # By content, so that a prompt and its duplicates fall on one side.
        distinct = sorted({digest(essence(row.prompt)) for _, row in rows})
        held_out.update(distinct[: round(len(distinct) * experiment.thresholds.confirmation)])

    columns = [
        [
            Conversation(
                number,
                category,
                CONFIRMATION if digest(essence(row.prompt)) in held_out else SELECTION,
                [row.prompt, *row.follow_ups][:turns],
                row.answer,
                turns is None or len(row.follow_ups) < turns,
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
        first.setdefault(digest([essence(row.prompt), row.follow_ups]), (number, row))
    if len(first) < len(rows):
        log.warning("Leaving out %d repeated prompt(s)", len(rows) - len(first))
    return list(first.values())
