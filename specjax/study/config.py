"""An experiment's config, checked and frozen. docs/reference/configs.md is made from it."""

import functools
import itertools
import json
import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
from ml_collections import ConfigDict
from pydantic import BeforeValidator, ValidationInfo, create_model

from specjax.api.defaults import DEFAULT_DRAFT, DEFAULT_TARGET
from specjax.api.parts import is_controlled, lookup, processors, verifier_name
from specjax.core.protocols import Drafter, Model, Policy, Processor, Verifier
from specjax.core.verifiers import VERIFIERS
from specjax.engine.fixed_tree import Tree
from specjax.engine.sampling_params import OPTIONS
from specjax.inputs import config_files, schema
from specjax.inputs.prompt_files import FilePrompt, OnError, read_set
from specjax.inputs.schema import Flag, Listed, Maybe, Text, check, default
from specjax.inputs.suites import SUITE, Suite
from specjax.runs import parts
from specjax.study import cells
from specjax.study.cells import AUTO, CONTROLLED, FOLLOWS, OTHER_KEYS, PLAIN, Cell, Label
from specjax.study.protocols import Protocol
from specjax.study.verdicts import Thresholds
from specjax.utils import user_code
from specjax.utils.errors import SpecjaxError, suggestion
from specjax.utils.files import Json
from specjax.utils.values import checked_gamma, checked_number, choice, is_none, listed, text

log = logging.getLogger(__name__)

MAX_CELLS = 10_000  # with each seed counted
Score = Callable[[str, Any], float]  # from a request's text and its record's `answer`
Name = str | int  # of a part. A fixed gamma is its own name
T = TypeVar("T")
_ONLY_FOR_RUNS = "concurrency", "rate", "prefix_cache", "hourly_price", "score", "verdict", "protocol"
_KINDS = {"target": Model, "draft": Drafter, "verifier": Verifier, "gamma": Policy}
_RESERVED = {"verifier": (PLAIN, AUTO, *VERIFIERS), "gamma": (PLAIN, AUTO), "draft": (PLAIN,), "target": ()}


def _resolved(key: str, given: object, kind: Any, info: ValidationInfo) -> Any:
    """FILE.py:NAME may lie beside the config."""
    return user_code.resolve(key, given, kind, (info.context or {})["folder"])


def _part(key: str, given: object, info: ValidationInfo) -> tuple[Name, Any]:
    """Its name if it is given none, and the part: an object, or what `specjax.load` knows by name."""
    if key == "gamma" and isinstance(given, Tree | str) and str(given).startswith(cells.TREE):
        return str(tree := Tree.parse(str(given))), tree
    if isinstance(part := _resolved(key, given, _KINDS[key], info), _KINDS[key]):
        return parts.name_of(part) if part is given else str(given), part
    given = PLAIN if key == "draft" and given is None else given
    name = checked_gamma(given) if key == "gamma" else text(key, given)
    if key == "verifier" and name not in (*VERIFIERS, AUTO):
        raise SpecjaxError(f"{key} is {name!r}; {suggestion(str(name), [AUTO, *VERIFIERS, 'FILE.py:NAME'])}")
    return name, name


def _parts_by_name(value: object, info: ValidationInfo) -> dict[Name, Any]:
    key, found = info.field_name or "", dict[Name, Any]()
    if isinstance(value, Mapping):
        for name in listed(key, list(value)):
            found[name] = part = _part(key, value[name], info)[1]
            if not isinstance(name, str) or not name.strip() or (name in _RESERVED[key] and part != name):
                raise SpecjaxError(f"{key} has a part named {name!r:.80}; give it a name of its own, as text")
        return found
    for item in listed(key, value):
        name, part = _part(key, item, info)
        if part is item and not isinstance(part, str | int):  # objects of one class are numbered
            alike = sum(parts.name_of(other) == name for other in found.values())
            name = f"{name} {alike + 1}" if alike else name
        found[name] = part
    return found


def _processors(value: object, info: ValidationInfo) -> list[Processor]:
    given = value if isinstance(value, list | tuple) else [] if is_none(value) else [value]
    return list(processors([_resolved("a processor", each, Processor, info) for each in given]))


def _score(value: object, info: ValidationInfo) -> Score | None:
    found = None if is_none(value) else _resolved("score", value, Callable, info)
    if found is not None and not callable(found):
        remedy = "give a function of the text and the answer, or FILE.py:NAME"
        raise SpecjaxError(f"score is {value!r:.80}; {remedy}")
    return found


def _lists(key: str, value: object) -> list[Any]:
    """Where one value may be a list, a sweep is a list of lists."""
    is_sweep = isinstance(value, list | tuple) and any(isinstance(x, list | tuple | None) for x in value)
    return listed(key, value) if is_sweep else [value]


def _as_json(key: str, value: object) -> Any:
    """As the manifest will hold it. It is checked with the first request."""
    try:
        return None if is_none(value) else json.loads(json.dumps(value))
    except (TypeError, ValueError, RecursionError):
        raise SpecjaxError(f"{key} is {value!r:.80}; give a dict of plain JSON values") from None


Lookup = Annotated[Any, BeforeValidator(lookup)]
AsJson = Annotated[Any, check(_as_json)]
Parts = Annotated[dict[Any, Any], BeforeValidator(_parts_by_name)]
Lists = Annotated[tuple[T, ...], check(_lists)]
Loads = Annotated[tuple[T, ...], check(lambda k, x: [] if repr(x) in ("None", "[]", "()") else listed(k, x))]
Categories = Annotated[list[str], check(lambda key, value: list(map(str, listed(key, value))))]
ForTarget = Annotated[Any, BeforeValidator(lambda x: np.asarray(x, object).tolist())]  # checked against it


def _sampling_key(name: str) -> tuple[Any, Any]:
    """The type and the default of a key that is a field of `SamplingParams`."""
    usual, limits = cells.SAMPLING_DEFAULTS[name], OPTIONS[name].metadata["limits"]
    number: Any = Annotated[Any, check(lambda key, value: checked_number(key, value, limits))]
    kind = number if limits else Flag if isinstance(usual, bool) else AsJson
    return kind if name in cells.REQUEST_KEYS else Listed[number], usual


_FIELDS: Any = {x: _sampling_key(x) for x in ("temperature", *cells.FILTER_KEYS, *cells.REQUEST_KEYS)}
_SamplingKeys: Any = create_model("SamplingKeys", __base__=schema.Config, **_FIELDS)


class Keys(_SamplingKeys):
    """A key may hold a list of values to sweep, except for those from `system` on.

    There may be 10,000 cells, with each seed counted. `stop`, `eos_token_ids` and `categories` are lists
    already, so sweep them with a list of lists. On the command line, quote text that looks like a number or a
    list: `--config.stop="'1,'"`.

    Attributes:
        target, draft, verifier, gamma: As for `load`. A dict gives each value a name. With another target,
            name a draft too. In frames, plain decoding has gamma 0, and a policy has -1 and its name in
            `policy`.
        lookup: As for `load`, but off, so that a draft's figures are its own.
        dtype, mesh, shard_draft, draft_weights, draft_vocabulary, target_weights: As for `load`.
        temperature, top_k, top_p, min_p, repetition_penalty, max_new_tokens, stop, eos_token_ids, raw: As for
            `generate`. The model's own repetition penalty and stop strings are not used.
        batch_size: Rows decoded at once, and never more than there are prompts.
        seed: Seeds are repeats within a cell. A request has the same seed in every cell.
        concurrency: Conversations under way at once. None is the batch size.
        rate: Poisson arrivals a second. Rates and concurrencies give separate cells.
        prompts: A file, from the working directory or the config's, or "suite". "builtin:tasks" is 80
            model-written prompts in eight categories and several languages, and "builtin:collapse" is 18.
        rename, categories: A dict that renames or merges categories, and then the ones to keep.
        per_category: Prompts from each, evenly spaced through the file. None is all.
        turns: Of a record's `turns`. Each follows the cell's own answer to the one before. None is all.
        system, chat_template_kwargs, json_schema, regex, logit_bias: As for `generate`.
        presence_penalty, frequency_penalty, min_new_tokens: Likewise. The model's own are not used.
        use_generation_config: Follow the model's suppressed and biased tokens.
        separate_reasoning: Store a thought apart from the `text` that is scored. A later turn gives it to the
            chat template as `reasoning_content`.
        processors, prefix_cache: As for `load`. The cache starts empty in each wave of requests.
        column, on_error: The prompt file's column or template, and "skip" to leave out bad records.
        hourly_price: Of the machine, for `cost_per_million`.
        score: A function `(text, answer)` to a number, of a record's last turn and its `answer`.
        protocol: "eagle" or "deepspec" counts τ as that codebase does.
    """

    target: Parts = default(DEFAULT_TARGET)
    dtype: Listed[Text] = default("bfloat16")
    mesh: Listed[schema.MeshSizes] = default(None)
    shard_draft: Listed[Flag] = default(False)
    draft_weights: Listed[Text] = default(AUTO)
    draft_vocabulary: Listed[Maybe[schema.Count]] = default(None)
    target_weights: Listed[Text] = default("full")
    draft: Parts = default(DEFAULT_DRAFT)
    verifier: Parts = default(AUTO)
    gamma: Parts = default(AUTO)
    lookup: Listed[Lookup] = default(False)
    batch_size: Listed[Annotated[int, schema.whole(1, 2**16)]] = default(1)
    seed: Listed[Annotated[int, schema.whole(0, 2**63 - 1)]] = default(0)
    concurrency: Loads[Annotated[int, schema.whole(1, 2**16)]] = default(None)
    rate: Loads[schema.Positive] = default(None)
    prompts: Listed[Text] = default("builtin:tasks")
    categories: Lists[Categories | None] = default(None)
    rename: Listed[schema.Renaming] = default(None)
    per_category: Listed[schema.CountOrAll] = default(None)
    turns: Listed[schema.CountOrAll] = default(None)
    raw: Listed[Flag] = default(False)
    max_new_tokens: Listed[schema.Count] = default(128)
    stop: Lists[ForTarget] = ()
    eos_token_ids: Lists[ForTarget] = default(None)

    system: Maybe[Text] = None
    regex: Maybe[Text] = None
    processors: Annotated[list[Processor], BeforeValidator(_processors)] = default(None)
    prefix_cache: Annotated[float, schema.number(0, 1e6)] = 0.0
    column: Maybe[Text] = None
    on_error: OnError = "raise"
    hourly_price: Maybe[Annotated[float, schema.number(0, 1e9)]] = None
    score: Annotated[Score | None, BeforeValidator(_score)] = None
    protocol: Maybe[Protocol] = None
    verdict: Thresholds
    suite: Suite


def default_config() -> ConfigDict:
    """Every key with its default. A config's `get_config` changes some, and returns it."""
    return Keys.default_config()


class Experiment:
    """The cells of a config, and the values behind their labels."""

    def __init__(self, keys: Keys, folder: Path, typed: set[str]) -> None:
        self.thresholds, self.score, self.processors = keys.verdict, keys.score, keys.processors
        self._read_set = functools.cache(lambda name: read_set(name, folder, keys.column, keys.on_error))
        self._read_suite = functools.cache(
            lambda names: keys.suite.prompts(folder, names, keys.column, keys.on_error)
        )
        self._benchmarks = [each.name for each in keys.suite.benchmarks]
        defaults = Keys.read({}, {}, folder=folder)
        self.changed = {key for key, items in keys if items != getattr(defaults, key)}
        self.typed = typed  # the keys that the command or the call named, as opposed to the config
        self.values: dict[str, dict[Any, Any]] = {}  # of each key that can be swept, by their labels
        self.resolved: dict[str, Any] = {}  # the config in JSON's terms: what a run folder is known by
        for key, items in keys:
            if key in _KINDS or isinstance(items, tuple):
                self.values[key] = items if key in _KINDS else {cells.label_of(key, x): x for x in items}
                distinct = list(items if key in _KINDS else self.values[key].values())  # parts, by name
                self.resolved[key] = distinct[0] if key in OTHER_KEYS and len(distinct) == 1 else distinct
            elif key not in ("score", SUITE):  # a score may change in a run that has ended
                self.resolved[key] = items
        if self._benchmarks:  # their hashes say which prompts they are, wherever they come from
            self.resolved[SUITE] = keys.suite.model_dump(exclude={"source", "unused"})
        self.resolved["verdict"] = keys.verdict.model_dump()
        self.resolved["processors"] = list(map(parts.with_revision, keys.processors))
        self.values["policy"] = {name: x for name, x in keys.gamma.items() if not isinstance(name, int)}
        self.cells = _cells(self.values)  # without their baselines

    def __getitem__(self, key: str) -> Any:
        return self.resolved[key]

    def read_prompts(
        self, name: str, rename: Mapping[str, str], wanted: list[str] | None
    ) -> list[FilePrompt]:
        if name != SUITE or not self._benchmarks:
            return self._read_set(name)
        for category in wanted or ():
            choice("one of the categories", category, [rename.get(x, x) for x in self._benchmarks])
        return self._read_suite(
            tuple(x for x in self._benchmarks if not wanted or rename.get(x, x) in wanted)
        )

    @property
    def swept(self) -> dict[str, list[Label]]:
        """Those of OTHER_KEYS that are columns."""
        return {key: list(self.values[key]) for key, _ in self.cells[0].others}

    @property
    def logit_keys(self) -> list[str]:
        """The keys that are set and change the logits."""
        return [key for key in (*cells.LOGIT_KEYS, "processors") if self[key] not in (None, 0, [])]

    def leave_out(self, what: str, *keys: str) -> None:
        """What only `specjax run` uses, and `keys`. A config may have them, as it serves that command too."""
        idle = {key: key for key in (*_ONLY_FOR_RUNS, *keys) if key in self.changed}
        idle |= {"turns": "more than one turn"} if max(self.values["turns"]) > 1 else {}
        idle |= {"seed": "more than one seed"} if len(self["seed"]) > 1 else {}
        if refused := [name for key, name in idle.items() if key in self.typed]:
            raise SpecjaxError(f"{what} does not take {refused[0]}; leave it out, or use `specjax run`")
        if idle:
            log.warning("The config has %s, which %s leaves out", ", ".join(idle.values()), what)

    def value(self, cell: Cell, key: str) -> Any:
        """A key that is not swept has one. Plain decoding gets the first of a draft's key, to ignore."""
        values = self.values[key]
        return values.get(cell.columns.get(key, PLAIN), next(iter(values.values())))

    def by_target(self) -> list[list[Cell]]:
        """The cells that share the target's weights."""
        return [list(own) for _, own in itertools.groupby(self.cells, lambda x: x.labels(cells.TARGET_KEYS))]


def read_experiment(config: config_files.ConfigSource, changes: Mapping[str, Any]) -> Experiment:
    """`config` is a config file's name, a ConfigDict or None."""
    folder, given = config_files.folder_and_values(config)
    keys = Keys.read(given, changes, folder=folder)
    if list(keys.target) != [DEFAULT_TARGET] and "draft" not in {*given, *changes}:
        raise SpecjaxError("there is a target but no draft; name one from the target's family, or 'lookup'")
    return Experiment(keys, folder, {key.partition(".")[0] for key in changes})


def read_with_plain_logits(what: str, config: config_files.ConfigSource, changes: Json) -> Experiment:
    """For a check or an audit, which read the target's own logits."""
    as_loaded = {"lookup": True} if config is None else {}  # with no config, they are of what `load` gives
    experiment = read_experiment(config, {FOLLOWS: False, "protocol": None} | as_loaded | changes)
    if keys := experiment.logit_keys + [FOLLOWS] * experiment[FOLLOWS]:
        raise SpecjaxError(f"{what} does not take {keys[0]}; unset it, or use `specjax run`")
    experiment.leave_out(what)
    return experiment


def _cells(values: dict[str, dict[Any, Any]]) -> list[Cell]:
    """Those of one target come together."""
    others = [key for key in OTHER_KEYS if key != "policy" and len(values[key]) > 1]
    axes = [*others, "draft", "verifier", "gamma", "temperature", "batch_size"]
    loads = [(clients, 0.0) for clients in values["concurrency"]] + [(0, rate) for rate in values["rate"]]
    if (size := math.prod(len(values[key]) for key in [*axes, "seed"]) * max(len(loads), 1)) > MAX_CELLS:
        raise SpecjaxError(f"the sweep has {size:,} cells; sweep fewer values, up to {MAX_CELLS:,} cells")
    has_policies, found = set(values["policy"]) - {AUTO}, []
    for labels in itertools.product(*(values[key] for key in axes)):
        columns = dict(zip(axes, labels, strict=True))
        name: Name = columns["gamma"]
        if (draft := values["draft"][columns["draft"]]) == PLAIN or (gamma := values["gamma"][name]) == 0:
            continue
        is_fixed = isinstance(gamma, int)
        columns["gamma"] = gamma if is_fixed else CONTROLLED
        columns["verifier"] = verifier_name(columns["verifier"], is_controlled(gamma, draft))
        if has_policies:
            columns["policy"] = PLAIN if isinstance(name, int) else name
        if "lookup" in columns:
            columns["lookup"] = columns["lookup"] if cells.may_branch(columns) else PLAIN
        for clients, rate in loads or [(columns["batch_size"], 0.0)]:
            found.append(Cell.of(columns | {"concurrency": clients, "rate": rate}))
    if not found:
        raise SpecjaxError("nothing drafts, so there is nothing to compare; give a draft and a gamma above 0")
    return list(dict.fromkeys(found))
