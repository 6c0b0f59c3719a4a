"""One point of a sweep: a way to decode, under one workload."""

import json
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from specjax.engine.sampling_params import DEFAULTS
from specjax.utils.files import Json

PLAIN, AUTO = "none", "auto"
COPYING = "lookup", "history"  # the drafts that have no weights
TREE = "tree:"  # begins the name of a `Tree`
CONTROLLED = -1  # stands for gamma "auto" or a policy, in columns of numbers
SELECTION, CONFIRMATION = "selection", "confirmation"
Label = str | float  # of a key's value, in a column

CHOICE = ["draft", "verifier", "gamma"]  # what a user can pick
LOAD = ["batch_size", "concurrency", "rate"]
WORKLOAD = ["temperature", *LOAD]  # what they are given
CELL = CHOICE + WORKLOAD
REQUEST = ["seed", "prompt_id", "turn"]  # with the cell, names a row of results

# Any other key is a column only in runs that sweep it. Those of the draft share a baseline, which has these:
DRAFT_KEYS: dict[str, Label] = {
    "policy": PLAIN,
    "draft_weights": PLAIN,
    "draft_vocabulary": 0,
    "shard_draft": False,
    "lookup": PLAIN,
}
TARGET_KEYS = ["target", "dtype", "mesh", "target_weights"]
PROMPT_KEYS = ["prompts", "categories", "rename", "per_category", "turns"]
FILTER_KEYS = ["top_k", "top_p", "min_p", "repetition_penalty"]
DECODING_KEYS = ["max_new_tokens", *FILTER_KEYS, "stop", "eos_token_ids", "raw"]
OTHER_KEYS = [*TARGET_KEYS, *PROMPT_KEYS, *DECODING_KEYS, *DRAFT_KEYS]
# A run has no use for the generation config's penalty and least length, as it states its own.
SAMPLING_DEFAULTS: Json = DEFAULTS | {"repetition_penalty": 1.0, "min_new_tokens": 0}
_APART = *DECODING_KEYS, "temperature", "seed", "n", "logprobs", "logprobs_mode", "trace", "on_error"
REQUEST_KEYS = [key for key in DEFAULTS if key not in _APART]  # the other options, which take one value
LOGIT_KEYS = "json_schema", "regex", "logit_bias", "presence_penalty", "frequency_penalty", "min_new_tokens"
FOLLOWS, SEPARATES = "use_generation_config", "separate_reasoning"
ZERO_IS_ALL = "draft_vocabulary", "per_category", "turns"
PART_KEYS = "target", "draft", "verifier", "policy"


def cell_columns(present: Container[str]) -> list[str]:
    """`present` is a frame, or the swept keys."""
    return CELL + [key for key in OTHER_KEYS if key in present]


def workload_columns(present: Container[str]) -> list[str]:
    return [key for key in cell_columns(present) if key not in (*CHOICE, *DRAFT_KEYS)]


def label_of(key: str, value: Any) -> Label:
    """A column holds numbers or text, never both."""
    if key in ZERO_IS_ALL:
        return value or 0
    if key == "lookup":  # whose guess joins a tree
        return {True: "lookup", False: PLAIN}.get(value, value)
    is_compound = key in ("mesh", "categories", "rename", "stop", "eos_token_ids")
    return json.dumps(value, ensure_ascii=False, sort_keys=True, default=repr) if is_compound else value


def in_words(key: str, label: Label) -> str:
    return f"{key} {'all' if key in ZERO_IS_ALL and not label else label}"


def prompt_set(columns: Mapping[str, Any]) -> str:
    """Tells apart the prompts of a run that sweeps their keys. It is empty in any other."""
    return ", ".join(in_words(key, columns[key]) for key in PROMPT_KEYS if key in columns)


def may_branch(columns: Mapping[str, Any]) -> bool:
    """Could the cell's draft grow a tree? Lookup's guesses join nothing else."""
    is_chain = columns["verifier"] in ("token", "block") or columns["draft"] in COPYING
    return columns["gamma"] == CONTROLLED and not is_chain


def gamma_name(gamma: int, policy: Label = PLAIN) -> Label:
    return policy if policy != PLAIN else AUTO if gamma == CONTROLLED else gamma


class Cell(NamedTuple):
    draft: str
    verifier: str
    gamma: int
    temperature: float
    batch_size: int
    concurrency: int  # conversations under way at once, or 0 when they arrive at a rate
    rate: float  # conversations a second, or 0
    others: tuple[tuple[str, Label], ...] = ()  # the other swept keys, in the order of OTHER_KEYS

    @classmethod
    def of(cls, columns: Mapping[str, Any]) -> "Cell":
        others = tuple((key, columns[key]) for key in OTHER_KEYS if key in columns)
        return cls._make([*(columns[key] for key in CELL), others])

    @property
    def columns(self) -> Json:
        return dict(zip(CELL, self, strict=False)) | dict(self.others)

    def labels(self, keys: Container[str]) -> tuple[Label, ...]:
        """Of those among `keys` that are swept."""
        return tuple(label for key, label in self.others if key in keys)

    @property
    def baseline(self) -> "Cell":
        others = tuple((key, DRAFT_KEYS.get(key, label)) for key, label in self.others)
        return self._replace(draft=PLAIN, verifier=PLAIN, gamma=0, others=others)

    @property
    def prompt_set(self) -> str:
        return prompt_set(self.columns)

    @property
    def at_full_batch(self) -> "Cell":
        """With no queue, as a check or an audit decodes."""
        return self._replace(concurrency=self.batch_size, rate=0.0)

    @property
    def slots(self) -> int:
        return min(self.batch_size, self.concurrency or self.batch_size)

    @property
    def gamma_name(self) -> Label:
        return gamma_name(self.gamma, self.columns.get("policy", PLAIN))

    @property
    def others_in_words(self) -> str:
        hidden = ["policy"] if self.gamma else DRAFT_KEYS
        return "".join(f", {in_words(key, label)}" for key, label in self.others if key not in hidden)

    def __str__(self) -> str:
        choice = f"{self.draft}, {self.verifier}, gamma {self.gamma_name}" if self.gamma else "plain decoding"
        load = f"{self.rate:g} a second" if self.rate else f"concurrency {self.concurrency}"
        workload = f"temperature {self.temperature:g}, batch {self.batch_size}, {load}"
        return f"{choice} at {workload}{self.others_in_words}"
