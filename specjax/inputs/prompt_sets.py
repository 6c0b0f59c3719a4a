"""The built-in prompt sets, and the choice of a file's prompts by category."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from specjax.inputs.prompt_files import FilePrompt, OnError, read_prompts
from specjax.utils.errors import SpecjaxError, suggestion
from specjax.utils.user_code import locate

log = logging.getLogger(__name__)

T = TypeVar("T")
BUILT_IN = {f"builtin:{path.stem}": path for path in sorted(Path(__file__).parent.glob("prompts/*.jsonl"))}


def evenly_spaced(rows: Sequence[T], most: int | None) -> list[T]:
    count = min(most or len(rows), len(rows))
    return [rows[len(rows) * i // count] for i in range(count)]


def read_set(name: str, beside: Path, column: str | None, on_error: OnError) -> list[FilePrompt]:
    """A built-in set, or a file that a config in the folder `beside` names."""
    if name.startswith("builtin:") and name not in BUILT_IN:
        raise SpecjaxError(f"there is no prompt set {name!r}; {suggestion(name, BUILT_IN)}")
    return read_prompts(BUILT_IN.get(name) or locate(name, beside), column, on_error)


def by_category(
    name: str, rows: list[FilePrompt], rename: Mapping[str, str], categories: Sequence[str] | None = None
) -> dict[str, list[tuple[int, FilePrompt]]]:
    """A set's prompts, with their numbers."""
    groups, unused = defaultdict(list), set(rename)
    for number, row in enumerate(rows, 1):
        category = row.category or "uncategorised"
        groups[rename.get(category, category)].append((number, row))
        unused.discard(category)
    if unused:
        log.warning("%r has no category %r to rename", name, min(unused))
    for wanted in categories or ():
        if wanted not in groups:
            raise SpecjaxError(f"{name!r} has no category {wanted!r}; {suggestion(wanted, groups):.300}")
    return {category: groups[category] for category in categories or groups}
