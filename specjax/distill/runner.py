"""From a config to a measured draft. With several hosts, each runs all of this, and the first writes."""

import contextlib
import functools
import logging
import math
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import cast

import jax
import numpy as np

from specjax.distill import export, planning, results, sweeps
from specjax.distill.answers import Generator
from specjax.distill.batches import Example, PackedBatch, Stream, StreamPosition
from specjax.distill.checkpoints import Checkpoints, TrainProgress
from specjax.distill.config import DistillConfig
from specjax.distill.corpus import Corpus, Sources
from specjax.distill.folders import MetricsLog, RunFolder, held
from specjax.distill.optimisers import fingerprint, learning_rate, optimiser_for
from specjax.distill.replay import Replay
from specjax.distill.results import ELSEWHERE, HELD_OUT, TRAIN, Distillation, Sweep
from specjax.distill.store import MARKER, Store
from specjax.distill.students import registry
from specjax.distill.students.base import Arrays, NetworkStudent, Trainable
from specjax.distill.teacher import LoadedTeacher
from specjax.distill.trainer import StepMetrics, Trainer
from specjax.engine import hosts, memory
from specjax.engine.request import Request
from specjax.inputs.config_files import ConfigSource
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.model import LanguageModel
from specjax.runs import parts
from specjax.runs.manifests import MANIFEST
from specjax.runs.provenance import date_of, environment
from specjax.utils import files, termination
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

log = logging.getLogger(__name__)


def run(source: ConfigSource, out: str | os.PathLike[str], /, **changes: object) -> Distillation | Sweep:
    """Trains a draft into `out/draft`, or resumes or extends that.

    `source` is a config file's name, a ConfigDict or None. `changes` override its keys:
    `train={"steps": 10}` changes that one key of the section. Lists make a sweep, with a folder for each run.
    """
    path = Path(out).expanduser()
    with hosts.failing_together():
        cells = sweeps.cells(source, changes, path)
    return sweeps.run(cells, path, _run_one) if cells[0].values else _run_one(cells[0].config, path)


def _run_one(config: DistillConfig, path: Path) -> Distillation:
    with hosts.failing_together():
        setup = registry.setup_for(config)
        data_folder = Path(config.data.folder or path / results.DATA).expanduser()
        if data_folder.resolve() == path.resolve():
            raise SpecjaxError("data.folder is the run's own folder; give another, or leave it unset")
    date = date_of(path / MANIFEST, data_folder / MARKER)
    with hosts.failing_together():
        sources = Sources(config, setup.target, date)
        corpus = None if sources.writes_prompts else sources.split()
    free = config.data.batch_size, config.train.remat, dict(setup.mesh.shape)
    hosts.require_agreement("configs", config.settings(), free)
    if config.train.rows < (ways := setup.mesh.shape["data"]):
        log.warning("train.rows is less than the mesh's data=%d, so some devices will train on nothing", ways)
    backend = setup.backend  # it may run a program on every host, so none may have left
    with hosts.failing_together():
        student = registry.choose_student(config, setup)
        if not (path / results.RESULTS).exists():  # a run that has ended may need no step
            planning.require_room(student)
        inputs = _inputs(student, sources) | {"date": date}
    hosts.require_agreement("weights, code or data", inputs)

    # A host that left at once on SIGTERM would strand the others, so they leave together.
    in_step = termination.deferred() if jax.process_count() > 1 else contextlib.nullcontext()
    with termination.listening(), in_step, memory.explained_exhaustion(), held(path, "--out"):
        folder, machine = RunFolder(path), environment(backend)
        if hosts.on_first(lambda: folder.claim(inputs, machine, _checkpoints(student).values())):
            with held(data_folder, "data.folder"):
                _Run(student, folder, Store(data_folder, date), sources, corpus).finish()
        else:
            log.warning("This run had already ended; to go on, ask for more train.steps or train.epochs")
        hosts.stop_if_terminated()
        with hosts.failing_together():
            return results.load_run(path)


def _checkpoints(student: Trainable) -> dict[str, Checkpoint]:
    source = {"student": student.setup.draft} if registry.source_of(student.options) else {}
    return {"target": student.setup.target} | source


def _inputs(student: Trainable, sources: Sources) -> Json:
    """A run resumes only if none of this has changed."""
    config, own = student.options, student.options.own_parts()
    used = _checkpoints(student) | own
    return {
        "config": config.settings(),
        "parts": {role: parts.describe(part) for role, part in own.items()},
        "revisions": {"student": False} | {role: parts.revision(part) for role, part in used.items()},
        "dependencies": files.digest(list(map(parts.dependencies, used.values()))),
        "optimiser": fingerprint(student),
        "data_hash": sources.digest(),
        "fields_hash": sources.digest_of_fields(),
    }


class _Run:
    """Making one gathers the data, and takes up the training state from wherever it last stopped."""

    def __init__(
        self, student: Trainable, folder: RunFolder, store: Store, sources: Sources, corpus: Corpus | None
    ) -> None:
        config, train = student.options, student.options.train
        self._student, self._config, self._path = student, config, folder.path
        self._teacher = teacher = LoadedTeacher(student.setup, student.taps, store, config.data.batch_size)
        self._replay = Replay(teacher, config.eval.gamma, teacher.features_of, student.uses_target_output)
        self._corpus = corpus or sources.split(lambda requests: teacher.generator.answer(requests, "prompts"))
        self._held_out, self._test, examples = self._gather(self._corpus)
        self._initial = functools.cache(lambda: student.initial(teacher, examples))

        items: list[Example | Request] = [*examples, *self._corpus.for_student]
        self._stream = Stream(items, train.length, config.seed, config.data.refresh, self._sample)
        rows = train.rows * train.accumulation
        self._steps = steps = train.steps or math.ceil(train.epochs * self._stream.rows_in_epoch() / rows)
        self._trainer = trainer = Trainer(student, optimiser_for(student, steps))
        self._learning_rate = learning_rate(train, steps)
        self._compiled_step: jax.stages.Compiled | None = None

        self._extended_from = hosts.on_first(lambda: folder.begin(steps))
        self._checkpoints = Checkpoints(self._path / results.CHECKPOINTS)
        if saved := self._checkpoints.steps():
            log.warning("Resuming from step %d of %d", saved[-1], steps)
            self._state, self._progress = self._checkpoints.restore(saved[-1], trainer.layout)
        else:
            self._state = trainer.start(self._initial())
            self._progress = TrainProgress(0, StreamPosition(), config.seed)
        self._metrics = MetricsLog(self._path, self._progress.step)

    def _gather(self, corpus: Corpus) -> tuple[list[Example], list[Example], list[Example]]:
        """The answers to the held-out and the test prompts, and the examples that need no student."""
        teacher, train, cached = self._teacher, self._config.train, self._config.data.cache_features
        evaluated = [*corpus.held_out, *corpus.test]
        requests = [*(corpus.for_target if cached else ()), *(evaluated if self._student.taps else ())]
        # The most that the student will write, with its prompts.
        in_epoch = cached * sum(len(each.prompt) + each.budget for each in corpus.for_student)
        sampled = in_epoch * math.ceil(train.epochs)
        if train.steps and in_epoch:
            sampled = in_epoch + train.steps * math.prod(train.batch_shape)
        hosts.on_first(lambda: teacher.state_disk_cost(requests, corpus.given * cached, sampled))
        answers = teacher.answer(evaluated, "held-out answers", with_features=bool(self._student.taps))
        examples = teacher.answer(corpus.for_target, "training answers", cached) + corpus.given
        if cached:
            teacher.store_features(corpus.given)
        teacher.unload_unless_needed(not cached)
        return answers[: len(corpus.held_out)], answers[len(corpus.held_out) :], examples

    def finish(self) -> None:
        """`eval.times` measurements are spread over the steps since the run began, or was last extended."""
        first = self._extended_from
        last = max(self._steps, self._progress.step)  # an older release may have counted more rows
        times = min(self._config.eval.times, last - first)
        measured = sorted({0, *(first + round((last - first) * i / times) for i in range(times + 1))})
        with contextlib.closing(self._metrics):
            self._checkpoints.save(self._state, self._progress)
            while True:
                if (step := self._progress.step) in measured and step not in self._metrics.scores:
                    self._measure(step)
                # The earliest of equals, among those that are on disk.
                best = max(self._checkpoints.steps(), key=lambda saved: self._metrics.scores.get(saved, 0))
                self._checkpoints.keep_only({best, step})
                if step == last:
                    break
                self._train(until=min(later for later in measured if later > step))
        state = self._state if best == last else self._checkpoints.restore(best, self._trainer.layout)[0]
        self._export(best, state.weights())

    def _train(self, until: int) -> None:
        """Until that step or until something calls for a checkpoint, and saves one."""
        trainer, teacher, config = self._trainer, self._teacher, self._config
        count, cached = config.train.rows * config.train.accumulation, config.data.cache_features

        def next_batch() -> tuple[PackedBatch, StreamPosition]:
            rows, position = self._stream.take(self._progress.position, count)
            seed = config.seed, 2, self._progress.step  # the 2 sets it apart from the stream's seeds
            with hosts.failing_together():
                batch = trainer.batch(rows, teacher.features_of if cached else None, seed)
            return trainer.placed(batch), position

        # Sampling and compiling are slow, so they happen here, where nothing is unsaved.
        batch, position = next_batch()
        if self._compiled_step is None:
            log.info("Compiling the training step")
            self._teacher_params = teacher.params(self._student.dtype, is_online=not cached)
            self._compiled_step = trainer.compile(self._teacher_params, batch)
            with hosts.failing_together():
                planning.require_room_for(self._compiled_step, trainer.mesh)
        deadline = time.monotonic() + 60 * config.train.save_minutes
        with termination.deferred():
            for step in range(self._progress.step + 1, until + 1):
                started = time.perf_counter()
                self._state, metrics = self._compiled_step(self._state, self._teacher_params, batch)
                self._record(step, jax.device_get(metrics), time.perf_counter() - started)
                self._progress = self._progress._replace(step=step, position=position)
                is_due = hosts.anywhere(time.monotonic() >= deadline or termination.requested.is_set())
                if is_due or step == until or self._stream.must_sample(position, count):
                    break
                batch, position = next_batch()
            self._checkpoints.save(self._state, self._progress)
        hosts.stop_if_terminated()

    def _record(self, step: int, metrics: StepMetrics, seconds: float) -> None:
        if not metrics.is_finite():
            raise SpecjaxError(
                f"the loss or the weights are not finite at step {step}, and the checkpoint of step "
                f"{max(self._checkpoints.steps())} is intact; try a lower train.learning_rate {ELSEWHERE}"
            )
        values = metrics.named() | {"seconds": seconds}
        if self._config.train.takes_rate:
            values["learning_rate"] = float(self._learning_rate(step - 1))
        self._metrics.add(TRAIN, step, **{name: float(f"{value:.5g}") for name, value in values.items()})
        status = f"loss {values['loss']:.3f}, about {(self._steps - step) * seconds / 60:.0f} min to go"
        log.info("Step %d of %d: %s", step, self._steps, status, extra={"lasting": True})

    def _measure(self, step: int) -> None:
        started, drafter = time.perf_counter(), self._student.drafter(self._state.weights())
        accepted = np.concatenate(self._replay.accepted(drafter, self._corpus.held_out, self._held_out))
        score = sum(each.answer_length for each in self._held_out) / len(accepted)
        first, seconds = float(np.mean(accepted > 0)), time.perf_counter() - started
        self._metrics.add(HELD_OUT, step, tokens_per_round=score, first_accepted=first, seconds=seconds)
        log.warning("Step %d of %d: %.2f tokens per round on held-out prompts", step, self._steps, score)

    def _export(self, best_step: int, best: Arrays) -> None:
        """Judges the first and the best weights on the test prompts, and writes the draft and the results."""
        student, corpus, test = self._student, self._corpus, self._test
        start = {name: np.asarray(self._initial()(name), x.dtype) for name, x in student.layout.items()}
        before, after = (self._replay.accepted(student.drafter(x), corpus.test, test) for x in (start, best))
        data: Json = {"target": corpus.for_target, "student": corpus.for_student, "given": corpus.given}
        outcome = {
            "steps": self._steps,
            "best_step": best_step,
            "data": {source: len(items) for source, items in data.items()},
            "generating_seconds": round(self._teacher.generator.seconds, 1),
            "prompts": [
                {"category": category, "tokens": text.answer_length, "before": old, "after": new}
                for category, text, old, new in zip(corpus.categories, test, before, after, strict=True)
            ],
        }

        def write() -> None:
            export.write_draft(student, best, replace(results.load_run(self._path), results=outcome))
            files.write_atomically(self._path / results.RESULTS, files.as_line(outcome))

        hosts.on_first(write)

    @functools.cached_property
    def _student_generator(self) -> Generator:
        """Its answers lie with the checkpoints, as a resumed run has lost the weights that wrote them."""

        def load() -> LanguageModel:  # no other kind of student takes `data.student_share`
            student = cast(NetworkStudent, self._student)
            return cast(LanguageModel, student.loaded(self._state.weights()))

        store = Store(self._path / results.CHECKPOINTS / "samples")
        return Generator(None, load, store, self._config.data.batch_size)

    def _sample(self, block: int, requests: list[Request]) -> list[Example]:
        generator = self._student_generator
        generator.identity = block
        fresh = [replace(each, key=(each.key[0], (each.key[1] + block) % 2**32)) for each in requests]
        answers = generator.answer(fresh, "the student's answers")
        known = self._teacher.config.vocabulary
        examples = [
            Example(each.prompt + [min(token, known - 1) for token in answer], len(each.prompt))
            for each, answer in zip(fresh, answers, strict=True)
        ]
        if self._config.data.cache_features:
            self._teacher.store_features(examples)
        return examples
