"""The course of training: steps, checkpoints and held-out measurements, from wherever it last stopped."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from specjax.distill.batches import Packed, Position, Stream
from specjax.distill.checkpoints import Checkpoints, Progress
from specjax.distill.metrics import MetricsLog
from specjax.distill.results import CHECKPOINTS, ELSEWHERE, HELD_OUT, TRAIN
from specjax.distill.teacher import LoadedTeacher
from specjax.distill.trainer import Report, TeacherParams, Trainer, TrainState
from specjax.engine import hosts, memory
from specjax.utils import termination
from specjax.utils.errors import SpecjaxError

log = logging.getLogger(__name__)


class Training:
    def __init__(
        self, folder: Path, trainer: Trainer, teacher: LoadedTeacher, start: Callable[[], TrainState]
    ) -> None:
        self._trainer, self._teacher, self._recipe = trainer, teacher, trainer.student.recipe
        self._checkpoints = Checkpoints(folder / CHECKPOINTS)
        if saved := self._checkpoints.steps():
            log.warning("Resuming from step %d of %d", saved[-1], trainer.steps)
            self.state, self.progress = self._checkpoints.restore(saved[-1], trainer.layout)
        else:
            self.state, self.progress = start(), Progress(0, Position(), self._recipe.seed)
        self.metrics = MetricsLog(folder, self.progress.step)
        self._step: jax.stages.Compiled | None = None

    def best_step(self) -> int:
        """The earliest of equals, among those that are on disk."""
        scores = self.metrics.scores
        return max(self._checkpoints.steps(), key=lambda step: scores.get(step, 0))

    def best_state(self) -> TrainState:
        if self.best_step() == self.progress.step:
            return self.state
        return self._checkpoints.restore(self.best_step(), self._trainer.layout)[0]

    def run(self, stream: Stream, measure: Callable[[TrainState], dict[str, float]], first: int) -> None:
        """`eval.times` measurements are spread over the steps after `first`."""
        steps = max(self._trainer.steps, self.progress.step)  # an older release may have counted more rows
        times = min(self._recipe.eval.times, steps - first)
        measured = sorted({0, *(first + round((steps - first) * i / times) for i in range(times + 1))})
        self._save()
        while True:
            step = self.progress.step
            if step in measured and step not in self.metrics.scores:
                started = time.perf_counter()
                self.metrics.add(HELD_OUT, step, **measure(self.state), seconds=time.perf_counter() - started)
                log.warning(
                    "Step %d of %d: %.2f tokens per round on held-out prompts",
                    step,
                    steps,
                    self.metrics.scores[step],
                )
            self._checkpoints.keep_only({self.best_step(), step})
            if step == steps:
                return
            self._advance(stream, min(later for later in measured if later > step))

    def _save(self) -> None:
        log.info("Saving step %d", self.progress.step)
        self._checkpoints.save(self.state, self.progress)

    def _advance(self, stream: Stream, until: int) -> None:
        """Trains until that step or until something calls for a checkpoint, and saves one."""
        options, cached = self._recipe.train, self._recipe.data.cache_features
        count = options.rows * options.accumulation

        def next_batch() -> tuple[Packed, Position]:
            rows, position = stream.take(self.progress.position, count)
            with hosts.failing_together():
                stored = self._teacher.stored_features if cached else None
                batch = self._trainer.batch(rows, stored, self.progress.step)
            return self._trainer.placed(batch), position

        # Sampling and compiling are slow, so they happen here, where nothing is unsaved.
        batch, position = next_batch()
        if self._step is None:
            log.info("Compiling the training step")
            top = self._teacher.top(self._trainer.student.dtype)
            self._params = TeacherParams(top, None if cached else self._teacher.body())
            self._step = self._trainer.compile(self._params, batch)
            with hosts.failing_together():
                self._trainer.require_room(self._step, memory.room_on_each_device(self._trainer.mesh))
        deadline = time.monotonic() + 60 * options.save_minutes
        with termination.deferred():
            while True:
                started = time.perf_counter()
                self.state, report = self._step(self.state, self._params, batch)
                self._record(jax.device_get(report), time.perf_counter() - started)
                self.progress = self.progress._replace(step=self.progress.step + 1, position=position)
                is_due = hosts.anywhere(time.monotonic() >= deadline or termination.requested.is_set())
                if is_due or self.progress.step == until or stream.must_sample(position, count):
                    break
                batch, position = next_batch()
            self._save()
        hosts.stop_if_terminated()

    def _record(self, report: Report, seconds: float) -> None:
        step, steps, sums = self.progress.step + 1, self._trainer.steps, report.sums
        if not np.isfinite([report.loss, report.gradient_norm, report.weight_norm]).all():
            raise SpecjaxError(
                f"the loss or the weights are not finite at step {step}, and the checkpoint of step "
                f"{max(self._checkpoints.steps())} is intact; try a lower train.learning_rate {ELSEWHERE}"
            )
        positions = max(float(sums.positions[0]), 1)
        values = {
            "loss": float(report.loss),
            "alpha": float(sums.alpha[0]) / positions,
            "agreement": float(sums.agreement[0]) / positions,
            "positions": int(sums.positions[0]),
            "gradient_norm": float(report.gradient_norm),
            "learning_rate": float(self._trainer.schedule(step - 1)),
            "seconds": seconds,
        }
        self.metrics.add(TRAIN, step, **{name: float(f"{value:.5g}") for name, value in values.items()})
        left = f"about {(steps - step) * seconds / 60:.0f} min to go"
        log.info("Step %d of %d: loss %.3f, %s", step, steps, values["loss"], left, extra={"lasting": True})
