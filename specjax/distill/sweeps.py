"""Lists in a config: a run for each combination, all on one set of answers and features."""

import itertools
import logging
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from specjax.distill import plots, results
from specjax.distill.config import OPTIMISER, DistillConfig, read_distill_config
from specjax.distill.folders import held
from specjax.distill.optimisers import fingerprint
from specjax.distill.students.registry import choose_student
from specjax.engine import hosts
from specjax.inputs.config_files import ConfigSource, folder_and_values
from specjax.runs import parts
from specjax.runs.manifests import MANIFEST
from specjax.utils import files, values
from specjax.utils.errors import SpecjaxError

log = logging.getLogger(__name__)

MOST_RUNS = 64
_SECTIONS = "head", "block", "data", "train", "eval"
_LISTS = "layers", "head.taps", "block.taps"  # one value of these is a list already
_MAY_VARY = re.compile(r"student|layers|(head|block|train)\.(?!length).*")  # the others change the data


class Cell(NamedTuple):
    values: dict[str, str]  # as text, for the keys that were lists
    config: DistillConfig


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range | np.ndarray) and not isinstance(value, OPTIMISER)


def _dotted(config: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in config.items():
        is_section = name in _SECTIONS and isinstance(value, Mapping)
        found |= {f"{name}.{key}": x for key, x in value.items()} if is_section else {name: value}
    return found


def _texts(listed: list[Any]) -> list[str]:
    """Objects of one name are told apart by their places in the list."""
    names = [
        str(x) if _is_list(x) or isinstance(x, str | Path | float | int | np.number | None)
        else "optimiser" if isinstance(x, OPTIMISER) else parts.name_of(x)
        for x in listed
    ]  # fmt: skip
    return [f"{name} {place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]


def cells(source: ConfigSource, changes: Mapping[str, Any], out: Path) -> list[Cell]:
    """A config with no list has one, with no values."""
    changes = _dotted(changes)
    given = _dotted(folder_and_values(source)[1]) | changes
    lists = {
        key: values.listed(key, x)
        for key, x in given.items()
        if _is_list(x) and (key not in _LISTS or any(map(_is_list, x)))
    }
    if (count := math.prod(map(len, lists.values()))) > MOST_RUNS:
        raise SpecjaxError(f"the lists in the config make {count:,} runs; keep to {MOST_RUNS}")
    if lists and values.is_none(given.get("data.folder")):
        changes["data.folder"] = out / results.DATA
    found = []
    for chosen in itertools.product(*(zip(_texts(x), x, strict=True) for x in lists.values())):
        texts, picked = ({key: x[side] for key, x in zip(lists, chosen, strict=True)} for side in (0, 1))
        found.append(Cell(texts, read_distill_config(source, changes | picked)))
    for key in itertools.filterfalse(_MAY_VARY.fullmatch, lists):
        raise SpecjaxError(
            f"{key} is a list, and a sweep's runs share their data; give one value, and lists only for "
            "student, layers, and the keys of head, block and train but its length"
        )
    return found


def _folder_of(cell: Cell) -> str:
    """It does not depend on the other runs, so that a list may grow."""
    words = re.sub(r"[^\w.]+", "-", "-".join(cell.values.values()), flags=re.ASCII)[-60:].strip("-.")
    return f"{words}-{files.digest(sorted(cell.values.items()))[-6:]}".lstrip("-")


def run(cells: list[Cell], out: Path, run_one: Callable[[DistillConfig, Path], object]) -> results.Sweep:
    with hosts.failing_together():
        if (out / MANIFEST).exists():
            raise SpecjaxError(f"{str(out)!r} holds a single run; sweep {results.ELSEWHERE}")
        for cell in cells:  # so that no mistake in the last waits for the others to train
            fingerprint(choose_student(cell.config))
    with held(out, "--out"):
        ended: dict[str, dict[str, str]] = {}
        for number, cell in enumerate(cells, 1):
            log.warning("Run %d of %d: %s", number, len(cells), _folder_of(cell))
            run_one(cell.config, out / _folder_of(cell))
            ended[_folder_of(cell)] = cell.values
            hosts.on_first(lambda: _write(out, ended))
    with hosts.failing_together():
        return cast(results.Sweep, results.load(out))


def _write(out: Path, ended: Mapping[str, dict[str, str]]) -> None:
    files.write_json(out / results.SWEEP, results.SWEEP_FORMAT | {"runs": ended})
    figure = plots.sweep(cast(results.Sweep, results.load(out)))
    files.write_atomically(out / results.FIGURE, figure._repr_png_())
