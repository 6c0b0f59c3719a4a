"""Training state on disk, through Orbax. Each host writes its own shards, and a step appears whole."""

import contextlib
import logging
import os
import re
import shutil
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from specjax.core.protocols import PyTree
from specjax.distill.batches import StreamPosition
from specjax.distill.trainer import TrainState
from specjax.engine import hosts
from specjax.utils import files
from specjax.utils.errors import SpecjaxError, brief

log = logging.getLogger(__name__)

ITEM, DELETED = "default", ".deleted"  # Orbax's folder inside a step's, and where it moves old steps


class TrainProgress(NamedTuple):
    """The data's order and the student's samples follow from `seed` and `position`: the random state."""

    step: int
    position: StreamPosition
    seed: int


def _named(state: TrainState) -> dict[str, PyTree]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator=":").replace(".", "-"): x for path, x in leaves}


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """Orbax, asyncio and TensorStore each print tracebacks for an error that is also raised."""
    hook, absl, tasks = sys.unraisablehook, logging.getLogger("absl"), logging.getLogger("asyncio")

    def unless_late(failure: "sys.UnraisableHookArgs") -> None:
        if str(failure.exc_value) != "Event loop is closed":
            hook(failure)

    def is_not_orbax(record: logging.LogRecord) -> bool:
        return "orbax" not in record.getMessage()

    level, sys.unraisablehook = absl.level, unless_late
    absl.setLevel(logging.CRITICAL)
    tasks.addFilter(is_not_orbax)
    try:
        yield
    finally:
        absl.setLevel(level)
    # After an error these two stay, as the other arrays' tasks go on failing for a while.
    sys.unraisablehook = hook
    tasks.removeFilter(is_not_orbax)


def _cause(error: Exception) -> str:
    """TensorStore gives it as a number, after a long list of paths."""
    code = re.search(r"os_error_code='(\d+)'", str(error))
    return os.strerror(int(code[1])) if code else getattr(error, "strerror", None) or brief(error)


class Checkpoints:
    """Every host calls the same methods in the same order."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        hosts.on_first(self._clear_leftovers)
        options = ocp.CheckpointManagerOptions(
            enable_async_checkpointing=False,  # the next step reuses the state's memory
            single_host_load_and_broadcast=True,
            lightweight_initialize=True,
            todelete_subdir=DELETED,
        )
        self._manager = ocp.CheckpointManager(
            self._folder, options=options, item_handlers=ocp.StandardCheckpointHandler()
        )

    def _clear_leftovers(self) -> None:
        """What is half written or half deleted."""
        with files.explained_writing(self._folder):
            self._folder.mkdir(exist_ok=True)
        for path in self._folder.iterdir():
            if path.name.endswith(DELETED) or ".orbax-checkpoint-tmp" in path.name:
                shutil.rmtree(path, ignore_errors=True)

    def steps(self) -> list[int]:
        return sorted(map(int, self._manager.all_steps()))

    @_unlogged()
    def save(self, state: TrainState, progress: TrainProgress) -> None:
        if progress.step in (earlier := self.steps()):
            return
        log.info("Saving step %d", progress.step)
        numbers = np.array([progress.step, *progress.position, progress.seed], np.int64)
        hosts.wait_for_all()
        try:
            saved = ocp.args.StandardSave(_named(state) | {"progress": numbers})
            self._manager.save(progress.step, args=saved, force=True)
        except Exception as error:  # TensorStore reports a full disk as a ValueError
            if hosts.is_first():
                self._clear_leftovers()
            kept = f"step {max(earlier)} is intact" if earlier else "there is no earlier one"
            raise SpecjaxError(
                f"the checkpoint of step {progress.step} cannot be written ({_cause(error)}); {kept}, "
                "so free some disk space and run the same command again"
            ) from None

    @_unlogged()
    def restore(self, step: int, layout: TrainState) -> tuple[TrainState, TrainProgress]:
        """Onto the mesh of `layout`, whichever it was saved from."""
        abstracts, path = _named(layout), self._folder / str(step)
        wanted = ocp.args.StandardRestore(abstracts | {"progress": np.zeros(4, np.int64)})
        item = path / hosts.on_first(lambda: ITEM if (path / ITEM).exists() else "")  # format 1 had none
        try:
            stored = ocp.Checkpointer(ocp.StandardCheckpointHandler()).restore(item, args=wanted)
        except Exception as error:
            remedy = "delete that folder to go on from an earlier step"
            raise SpecjaxError(f"{str(path)!r} cannot be read ({brief(error)}); {remedy}") from None
        step, block, row, seed = stored["progress"].tolist()
        state = jax.tree.unflatten(jax.tree.structure(layout), [stored[name] for name in abstracts])
        return state, TrainProgress(step, StreamPosition(block, row), seed)

    def keep_only(self, steps: Collection[int]) -> None:
        with files.explained_writing(self._folder):
            for step in sorted(set(self.steps()) - set(steps)):
                self._manager.delete(step)
        hosts.on_first(self._clear_leftovers)
