"""An experiment's config, checked and frozen. docs/experiments.md explains each key."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from specjax.api.defaults import DEFAULT_DRAFT, DEFAULT_TARGET
from specjax.api.loading import AUTO, verifier_name
from specjax.core.protocols import Drafter, Verifier
from specjax.core.verifiers import VERIFIERS
from specjax.inputs import config_files
from specjax.study.cells import CONTROLLED, PLAIN, Cell
from specjax.study.metrics import MEASURES
from specjax.study.verdicts import Thresholds
from specjax.utils import user_code
from specjax.utils.errors import SpecjaxError, suggestion
from specjax.utils.values import (
    COUNT,
    POSITIVE,
    checked_gamma,
    checked_number,
    count_or_all,
    flag,
    listed,
    mesh_sizes,
    optional,
    renaming,
    text,
)

MAX_CELLS = 10_000  # with each seed counted
_FILTERS = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_DEFAULTS: dict[str, Any] = {
    "target": DEFAULT_TARGET,
    "dtype": "bfloat16",
    "mesh": None,
    "shard_draft": False,
    "draft_weights": AUTO,
    "draft_vocabulary": None,
    "target_weights": "full",
    # Each of these may be a list, and every combination runs.
    "draft": DEFAULT_DRAFT,
    "verifier": AUTO,
    "gamma": AUTO,
    "temperature": 0.0,
    "batch_size": 1,
    "seed": 0,
    "concurrency": None,
    "rate": None,
    #
    "prompts": "builtin:tasks",
    "categories": None,
    "rename": None,
    "per_category": None,
    "turns": None,
    "raw": False,
    "max_new_tokens": 128,
    **_FILTERS,
    "stop": (),
    "eos_token_ids": None,
    "hourly_price": None,
    "verdict": vars(Thresholds()),
}


def default_config() -> ConfigDict:
    """Every key with its default. A config's `get_config` changes some, and returns it."""
    return ConfigDict(_DEFAULTS, type_safe=False)


@dataclass(frozen=True)
class Experiment:
    resolved: dict[str, Any]  # the whole config in JSON's terms: what a run folder is known by
    drafts: dict[str, Any]  # by name: the same name, or a Drafter
    verifiers: dict[str, Verifier]
    cells: list[Cell]  # without their baselines
    thresholds: Thresholds
    folder: Path  # the config's

    def __getitem__(self, key: str) -> Any:
        return self.resolved[key]

    @property
    def decoding(self) -> dict[str, Any]:
        """Arguments of `generate` that no cell changes."""
        return {key: self[key] for key in (*_FILTERS, "max_new_tokens", "stop", "eos_token_ids", "raw")}


def read_experiment(config: Any, changes: Mapping[str, Any]) -> Experiment:
    """`config` is a config file's name, a ConfigDict or None."""
    folder, given = config_files.folder_and_values(config)
    values = config_files.resolve(_DEFAULTS, given, changes)
    if values["target"] != DEFAULT_TARGET and "draft" not in {*given, *changes}:
        raise SpecjaxError("there is a target but no draft; name one from the target's family, or 'lookup'")

    drafts = _parts("draft", values["draft"], Drafter, folder, str)
    verifiers = _parts("verifier", values["verifier"], Verifier, folder, _built_in_verifier)
    values |= {"draft": list(drafts), "verifier": list(verifiers)}
    values |= _checked_sweeps(values) | _checked_options(values)
    thresholds = _checked_thresholds(values["verdict"])
    values["verdict"] = vars(thresholds)
    drafts.pop(PLAIN, None)
    cells = _cells(values)
    verifiers = {cell.verifier: verifiers.get(cell.verifier) or VERIFIERS[cell.verifier] for cell in cells}
    return Experiment(values, drafts, verifiers, cells, thresholds, folder)


def _built_in_verifier(name: str) -> Verifier | None:
    if name not in (*VERIFIERS, AUTO):
        raise SpecjaxError(f"verifier is {name!r}; {suggestion(name, [AUTO, *VERIFIERS, 'FILE.py:NAME'])}")
    return VERIFIERS.get(name)


def _parts(key: str, value: Any, kind: type, folder: Path, built_in: Callable[[str], Any]) -> dict[str, Any]:
    """Drafters or verifiers, by the names that results give them."""
    parts: dict[str, Any] = {}
    for item in listed(key, value):
        if isinstance(item, kind):
            twins = sum(type(part).__name__ == type(item).__name__ for part in parts.values())
            parts[type(item).__name__ + (f" {twins + 1}" if twins else "")] = item
        elif isinstance(item, type):
            raise SpecjaxError(f"{key} is the class {item.__name__}; give an instance, {item.__name__}()")
        elif (name := text(key, PLAIN if item is None else item)).endswith(".py"):
            raise SpecjaxError(f"{key} is the file {name!r}; name the class in it too, as {name}:NAME")
        elif user_code.names_code(name):
            parts[name] = user_code.import_instance(name, kind, folder)
        else:
            parts[name] = built_in(name)
    return parts


def _checked_sweeps(values: dict[str, Any]) -> dict[str, list[Any]]:
    limits = {"concurrency": (True, 1, 2**16), "rate": POSITIVE, "seed": (True, 0, 2**63 - 1)}
    sweeps = {"gamma": list(dict.fromkeys(map(checked_gamma, listed("gamma", values["gamma"]))))}
    for key in ("temperature", "batch_size", "seed", "concurrency", "rate"):
        is_off = _DEFAULTS[key] is None and repr(values[key]) in ("None", "[]", "()")
        items = [] if is_off else listed(key, values[key])
        sweeps[key] = list(dict.fromkeys(checked_number(key, item, limits.get(key)) for item in items))
    return sweeps


def _checked_options(values: dict[str, Any]) -> dict[str, Any]:
    """The mesh, the stop strings and the end tokens are checked against the devices and the target."""
    checked: dict[str, Any] = {key: checked_number(key, values[key]) for key in _FILTERS}
    checked |= {key: text(key, values[key]) for key in ("target", "prompts", "dtype")}
    checked |= {key: flag(key, values[key]) for key in ("raw", "shard_draft")}
    checked |= {key: count_or_all(key, values[key]) for key in ("per_category", "turns")}
    checked["max_new_tokens"] = checked_number("max_new_tokens", values["max_new_tokens"], COUNT)
    checked["hourly_price"] = optional("hourly_price", values["hourly_price"], (False, 0, 1e9))
    if values["categories"] is not None:
        checked["categories"] = [str(x) for x in listed("categories", values["categories"])]
    checked |= {"rename": renaming("rename", values["rename"]), "mesh": mesh_sizes("mesh", values["mesh"])}
    for key in ("stop", "eos_token_ids"):
        checked[key] = np.asarray(values[key], object).tolist()
    return checked


def _checked_thresholds(given: dict[str, Any]) -> Thresholds:
    numbers = ("least_speedup", "least_category_speedup", "most_p95_ratio", "most_p95_seconds")
    if given["measure"] not in list(MEASURES):
        remedy = suggestion(str(given["measure"]), MEASURES)
        raise SpecjaxError(f"verdict.measure is {given['measure']!r:.80}; {remedy}")
    share = checked_number("verdict.confirmation", given["confirmation"], (False, 0, 1))
    return Thresholds(
        **{key: optional(f"verdict.{key}", given[key], POSITIVE) for key in numbers},
        exact=flag("verdict.exact", given["exact"]),
        measure=given["measure"],
        confirmation=share,
    )


def _cells(values: dict[str, Any]) -> list[Cell]:
    loads = [(clients, 0.0) for clients in values["concurrency"]] + [(0, rate) for rate in values["rate"]]
    axes = [values[key] for key in ("draft", "verifier", "gamma", "temperature", "batch_size")]
    if (size := math.prod(map(len, [*axes, values["seed"]])) * max(len(loads), 1)) > MAX_CELLS:
        raise SpecjaxError(f"the sweep has {size:,} cells; sweep fewer values, up to {MAX_CELLS:,} cells")
    cells = [
        Cell(
            draft,
            verifier_name(verifier, gamma == AUTO),
            CONTROLLED if gamma == AUTO else gamma,
            heat,
            batch,
            *load,
        )
        for draft, verifier, gamma, heat, batch in itertools.product(*axes)
        for load in loads or [(batch, 0.0)]
        if draft != PLAIN and gamma != 0
    ]
    if not cells:
        raise SpecjaxError("nothing drafts, so there is nothing to compare; give a draft and a gamma above 0")
    return list(dict.fromkeys(cells))
