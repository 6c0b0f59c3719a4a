"""Training state on disk, through Orbax. A step's folder appears whole or not at all."""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from specjax.distill.batches import Position
from specjax.distill.trainer import TrainState
from specjax.utils.errors import SpecjaxError, brief


class Progress(NamedTuple):
    """The data's order and the student's samples follow from `seed` and `position`: the random state."""

    step: int
    position: Position
    seed: int


def _named(state: TrainState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator=":").replace(".", "-"): x for path, x in leaves}


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._orbax = ocp.Checkpointer(ocp.StandardCheckpointHandler())

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdecimal())

    def save(self, state: TrainState, progress: Progress) -> None:
        if progress.step in self.steps():
            return
        numbers = np.array([progress.step, *progress.position, progress.seed], np.int64)
        try:
            self._folder.mkdir(exist_ok=True)
            self._orbax.save(self._folder / str(progress.step), _named(state) | {"progress": numbers})
        except Exception as error:  # TensorStore reports a full disk as a ValueError
            self.keep_only(self.steps())
            kept = f"step {max(self.steps())} is intact" if self.steps() else "there is no earlier one"
            raise SpecjaxError(
                f"the checkpoint of step {progress.step} cannot be written ({brief(error)}); {kept}, "
                "so free some disk space and run the same command again"
            ) from None

    def restore(self, step: int, layout: TrainState) -> tuple[TrainState, Progress]:
        """Onto the mesh of `layout`, whichever it was saved from."""
        abstracts, path = _named(layout), self._folder / str(step)
        try:
            stored = self._orbax.restore(path, abstracts | {"progress": np.zeros(4, np.int64)})
        except Exception as error:
            remedy = "delete that folder to go on from an earlier step"
            raise SpecjaxError(f"{str(path)!r} cannot be read ({brief(error)}); {remedy}") from None
        step, block, row, seed = stored["progress"].tolist()
        state = jax.tree.unflatten(jax.tree.structure(layout), [stored[name] for name in abstracts])
        return state, Progress(step, Position(block, row), seed)

    def keep_only(self, steps: Collection[int]) -> None:
        """Also clears away what a kill left half written or half deleted."""
        for step in set(self.steps()) - set(steps):
            (self._folder / str(step)).rename(self._folder / f"{step}.deleted")
        for path in self._folder.glob("*"):
            if path.name.endswith(".deleted") or ".orbax-checkpoint-tmp" in path.name:
                shutil.rmtree(path, ignore_errors=True)
