"""An experiment's config, checked and frozen. docs/experiments.md explains each key."""

import functools
import itertools
import json
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
from ml_collections import ConfigDict
from pydantic import BeforeValidator, ValidationInfo, field_validator

from specjax.api.defaults import DEFAULT_DRAFT, DEFAULT_TARGET
from specjax.api.parts import processors, verifier_name
from specjax.core.protocols import Processor
from specjax.inputs import config_files
from specjax.inputs.config_files import ConfigSource
from specjax.inputs.prompt_files import FilePrompt, OnError
from specjax.inputs.prompt_sets import read_set
from specjax.inputs.schema import (
    Config,
    Count,
    CountOrAll,
    Flag,
    Listed,
    Maybe,
    MeshSizes,
    Positive,
    Renaming,
    Text,
    check,
    default,
    number,
    whole,
)
from specjax.runs import parts
from specjax.study.cells import (
    AUTO,
    CONTROLLED,
    FOLLOWS,
    OTHER_KEYS,
    PLAIN,
    REQUEST_KEYS,
    SEPARATES,
    STEERING_KEYS,
    TARGET_KEYS,
    Cell,
    Label,
    label_of,
)
from specjax.study.named_parts import BY_NAME, Name
from specjax.study.verdicts import Thresholds
from specjax.utils import user_code
from specjax.utils.errors import SpecjaxError
from specjax.utils.values import checked_number, is_none, listed

log = logging.getLogger(__name__)

MAX_CELLS = 10_000  # with each seed counted
Score = Callable[[str, Any], float]  # from a request's text and its record's `answer`
T = TypeVar("T")
_ONLY_FOR_RUNS = "concurrency", "rate", "prefix_cache", "hourly_price", "score", "verdict"


def _lists(key: str, value: object) -> list[Any]:
    """Where one value may be a list, a sweep is a list of lists."""
    is_sweep = isinstance(value, list | tuple) and any(isinstance(x, list | tuple | None) for x in value)
    return listed(key, value) if is_sweep else [value]


def _as_for_generate(name: str) -> BeforeValidator:
    return check(lambda key, value: checked_number(name, value))


def _as_json(key: str, value: object) -> Any:
    """As the manifest will hold it. It is checked with the first request."""
    try:
        return None if is_none(value) else json.loads(json.dumps(value))
    except (TypeError, ValueError, RecursionError):
        raise SpecjaxError(f"{key} is {value!r:.80}; give a dict of plain JSON values") from None


AsJson = Annotated[Any, check(_as_json)]
Parts = Annotated[dict[Any, Any], BY_NAME]
Lists = Annotated[tuple[T, ...], check(_lists)]
Loads = Annotated[tuple[T, ...], check(lambda k, x: [] if repr(x) in ("None", "[]", "()") else listed(k, x))]
Categories = Annotated[list[str], check(lambda key, value: list(map(str, listed(key, value))))]
ForTarget = Annotated[Any, BeforeValidator(lambda x: np.asarray(x, object).tolist())]  # checked against it


class Keys(Config):
    """Each holds the values to sweep, but for those from `system` on, which take one."""

    target: Parts = default(DEFAULT_TARGET)
    dtype: Listed[Text] = default("bfloat16")
    mesh: Listed[MeshSizes] = default(None)
    shard_draft: Listed[Flag] = default(False)
    draft_weights: Listed[Text] = default(AUTO)
    draft_vocabulary: Listed[Maybe[Count]] = default(None)
    target_weights: Listed[Text] = default("full")
    draft: Parts = default(DEFAULT_DRAFT)
    verifier: Parts = default(AUTO)
    gamma: Parts = default(AUTO)
    temperature: Listed[Annotated[float, _as_for_generate("temperature")]] = default(0.0)
    batch_size: Listed[Annotated[int, _as_for_generate("batch_size")]] = default(1)
    seed: Listed[Annotated[int, whole(0, 2**63 - 1)]] = default(0)
    concurrency: Loads[Annotated[int, whole(1, 2**16)]] = default(None)
    rate: Loads[Positive] = default(None)
    prompts: Listed[Text] = default("builtin:tasks")
    categories: Lists[Categories | None] = default(None)
    rename: Listed[Renaming] = default(None)
    per_category: Listed[CountOrAll] = default(None)
    turns: Listed[CountOrAll] = default(None)
    raw: Listed[Flag] = default(False)
    max_new_tokens: Listed[Count] = default(128)
    top_k: Listed[Annotated[int, _as_for_generate("top_k")]] = default(0)
    top_p: Listed[Annotated[float, _as_for_generate("top_p")]] = default(1.0)
    min_p: Listed[Annotated[float, _as_for_generate("min_p")]] = default(0.0)
    repetition_penalty: Listed[Annotated[float, _as_for_generate("repetition_penalty")]] = default(1.0)
    stop: Lists[ForTarget] = ()
    eos_token_ids: Lists[ForTarget] = default(None)

    system: Maybe[Text] = None
    chat_template_kwargs: AsJson = None
    json_schema: AsJson = None
    regex: Maybe[Text] = None
    logit_bias: AsJson = None
    presence_penalty: Annotated[float, number(-1e6, 1e6)] = 0.0
    frequency_penalty: Annotated[float, number(-1e6, 1e6)] = 0.0
    min_new_tokens: Annotated[int, whole(0)] = 0
    use_generation_config: Flag = True
    separate_reasoning: Flag = True
    processors: list[Processor] = default(None)
    prefix_cache: Annotated[float, number(0, 1e6)] = 0.0
    column: Maybe[Text] = None
    on_error: OnError = "raise"
    hourly_price: Maybe[Annotated[float, number(0, 1e9)]] = None
    score: Score | None = None
    verdict: Thresholds

    @field_validator("processors", mode="before")
    @classmethod
    def _made(cls, value: object, info: ValidationInfo) -> list[Processor]:
        def made(each: object) -> object:
            is_named = isinstance(each, str) and user_code.names_code(each)
            folder = (info.context or {})["folder"]
            return user_code.import_instance(str(each), Processor, folder) if is_named else each

        given = value if isinstance(value, list | tuple) else [] if is_none(value) else [value]
        return list(processors(list(map(made, given))))

    @field_validator("score", mode="before")
    @classmethod
    def _imported(cls, value: object, info: ValidationInfo) -> Score | None:
        found = None if is_none(value) else value
        if isinstance(found, str) and user_code.names_code(found):
            found = user_code.import_object(found, (info.context or {})["folder"])
        if found is not None and (not callable(found) or isinstance(found, type)):
            remedy = "give a function of the text and the answer, or FILE.py:NAME"
            raise SpecjaxError(f"score is {value!r:.80}; {remedy}")
        return found


def default_config() -> ConfigDict:
    """Every key with its default. A config's `get_config` changes some, and returns it."""
    return Keys.default_config()


@dataclass(frozen=True)
class Experiment:
    resolved: dict[str, Any]  # the config in JSON's terms: what a run folder is known by
    values: dict[str, dict[Label, Any]]  # of the drafts, the verifiers and OTHER_KEYS, by their labels
    cells: list[Cell]  # without their baselines
    thresholds: Thresholds
    score: Score | None
    folder: Path  # the config's
    read_prompts: Callable[[str], list[FilePrompt]]  # each file once, however many cells choose from it
    processors: list[Processor]
    changed: set[str]  # the keys that are not at their defaults
    typed: set[str]  # those that the command or the call named, as opposed to the config

    def __getitem__(self, key: str) -> Any:
        return self.resolved[key]

    @property
    def swept(self) -> dict[str, list[Label]]:
        """Those of OTHER_KEYS that are columns."""
        return {key: list(self.values[key]) for key, _ in self.cells[0].others}

    @property
    def steering(self) -> list[str]:
        """The keys that are set and change the logits."""
        return [key for key in (*STEERING_KEYS, "processors") if self[key] not in (None, 0, [])]

    def require_plain_logits(self, what: str) -> None:
        if keys := self.steering + [FOLLOWS] * self[FOLLOWS]:
            raise SpecjaxError(f"{what} does not take {keys[0]}; unset it, or use `specjax run`")

    def leave_out(self, what: str, *keys: str) -> None:
        """What only `specjax run` uses, and `keys`. A config may have them, as it serves that command too."""
        idle = [key for key in (*_ONLY_FOR_RUNS, *keys) if key in self.changed]
        idle += ["turns"] * any(turns > 1 for turns in map(int, self.values["turns"]))
        idle += ["seed"] * (len(self["seed"]) > 1)
        names = {"seed": "more than one seed", "turns": "more than one turn"}
        if refused := [key for key in idle if key in self.typed]:
            cause = f"{what} does not take {names.get(refused[0], refused[0])}"
            raise SpecjaxError(f"{cause}; leave it out, or use `specjax run`")
        if idle:
            log.warning(
                "The config has %s, which %s leaves out", ", ".join(names.get(x, x) for x in idle), what
            )

    def value(self, cell: Cell, key: str) -> Any:
        """A key that is not swept has one. Plain decoding gets the first of a draft's key, to ignore."""
        values = self.values[key]
        return values.get(cell.columns.get(key, PLAIN), next(iter(values.values())))

    def by_target(self) -> list[list[Cell]]:
        """The cells that share the target's weights."""
        return [list(cells) for _, cells in itertools.groupby(self.cells, lambda x: x.labels(TARGET_KEYS))]


def read_experiment(config: ConfigSource, changes: Mapping[str, Any]) -> Experiment:
    """`config` is a config file's name, a ConfigDict or None."""
    folder, given = config_files.folder_and_values(config)
    keys = Keys.read(given, changes, folder=folder)
    if list(keys.target) != [DEFAULT_TARGET] and "draft" not in {*given, *changes}:
        raise SpecjaxError("there is a target but no draft; name one from the target's family, or 'lookup'")

    resolved: dict[str, Any] = {"hourly_price": keys.hourly_price, "verdict": keys.verdict.model_dump()}
    values: dict[str, dict[Label, Any]] = {}
    single = [*REQUEST_KEYS, FOLLOWS, SEPARATES, "prefix_cache", "column", "on_error"]
    for key, items in keys:
        if key in single:
            resolved[key] = items
            continue
        if isinstance(items, dict):  # parts, which are known by their names
            values[key], distinct = items, list(items)
        elif isinstance(items, tuple):
            values[key] = {label_of(key, item): item for item in items}
            distinct = list(values[key].values())
        else:
            continue
        resolved[key] = distinct[0] if key in OTHER_KEYS and len(distinct) == 1 else distinct
    values["policy"] = {name: gamma for name, gamma in keys.gamma.items() if not isinstance(name, int)}
    resolved["processors"] = [parts.describe(x) | {"revision": parts.revision(x)} for x in keys.processors]
    read = functools.cache(lambda name: read_set(name, folder, keys.column, keys.on_error))
    defaults = Keys.read({}, {}, folder=folder)
    changed = {key for key, items in keys if items != getattr(defaults, key)}
    typed = {key.partition(".")[0] for key in changes}
    return Experiment(
        resolved,
        values,
        _cells(values),
        keys.verdict,
        keys.score,
        folder,
        read,
        keys.processors,
        changed,
        typed,
    )


def _cells(values: dict[str, dict[Any, Any]]) -> list[Cell]:
    """Those of one target come together."""
    others = [key for key in OTHER_KEYS if key != "policy" and len(values[key]) > 1]
    axes = [*others, "draft", "verifier", "gamma", "temperature", "batch_size"]
    loads = [(clients, 0.0) for clients in values["concurrency"]] + [(0, rate) for rate in values["rate"]]
    if (size := math.prod(len(values[key]) for key in [*axes, "seed"]) * max(len(loads), 1)) > MAX_CELLS:
        raise SpecjaxError(f"the sweep has {size:,} cells; sweep fewer values, up to {MAX_CELLS:,} cells")
    has_policies, cells = set(values["policy"]) - {AUTO}, []
    for labels in itertools.product(*(values[key] for key in axes)):
        columns = dict(zip(axes, labels, strict=True))
        name: Name = columns["gamma"]
        if values["draft"][columns["draft"]] == PLAIN or (gamma := values["gamma"][name]) == 0:
            continue
        is_fixed = isinstance(gamma, int)
        columns["gamma"] = gamma if is_fixed else CONTROLLED
        columns["verifier"] = verifier_name(columns["verifier"], not is_fixed)
        if has_policies:
            columns["policy"] = PLAIN if isinstance(name, int) else name
        for clients, rate in loads or [(columns["batch_size"], 0.0)]:
            cells.append(Cell.of(columns | {"concurrency": clients, "rate": rate}))
    if not cells:
        raise SpecjaxError("nothing drafts, so there is nothing to compare; give a draft and a gamma above 0")
    return list(dict.fromkeys(cells))
