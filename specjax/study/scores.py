"""Holds each text to its record's `answer`. It comes after all decoding, so a mended score costs none."""

import math
import numbers
from collections.abc import Iterator

import numpy as np
import pandas as pd

from specjax.runs.parts import name_of
from specjax.study.cells import REQUEST, cell_columns, prompt_set
from specjax.study.config import Score
from specjax.study.prompt_sets import Conversation
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.files import Json


def scored(
    score: Score, requests: pd.DataFrame, prompt_sets: dict[str, list[Conversation]]
) -> Iterator[Json]:
    """The key and the score of each last turn that has an answer."""
    known = {(name, each.prompt_id): each for name, chosen in prompt_sets.items() for each in chosen}
    answered = requests[requests.error.isna()]
    for row in answered[[*cell_columns(requests), *REQUEST, "text"]].to_dict("records"):
        each, text = known[prompt_set(row), row["prompt_id"]], row.pop("text")
        if each.is_scored and row["turn"] == len(each.turns):
            yield row | {"score": _checked(score, text, each)}


def _checked(score: Score, text: str, each: Conversation) -> float:
    where = f"the score {name_of(score)}, on prompt {each.prompt_id} and the text {text!r:.60},"
    remedy = "mend it, in a file that defines no other part, and the same command scores the stored texts"
    try:
        value = score(text, each.answer)
    except Exception as error:  # users' code can raise anything
        raise SpecjaxError(f"{where} raised {type(error).__name__}: {brief(error)}; {remedy}") from None
    if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
        raise SpecjaxError(f"{where} gave {value!r:.60}, which is no finite number; {remedy}")
    return float(value)
