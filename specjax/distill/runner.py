"""From a config to a measured draft. With several hosts, each runs all of this, and the first writes."""

import contextlib
import functools
import logging
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import cast

import jax
import numpy as np

from specjax.distill import export, folders, results, room
from specjax.distill.answers import Generator
from specjax.distill.batches import Example, Stream
from specjax.distill.config import Recipe, read_recipe
from specjax.distill.corpus import Corpus, Sources
from specjax.distill.replay import Replay
from specjax.distill.results import Distillation
from specjax.distill.store import MARKER, Store
from specjax.distill.students import registry
from specjax.distill.students.base import InitialiserInputs, NetworkStudent, Trainable
from specjax.distill.teacher import LoadedTeacher
from specjax.distill.trainer import Trainer, TrainState
from specjax.distill.training import Training
from specjax.engine import hosts, memory
from specjax.engine.request import Request
from specjax.inputs.config_files import ConfigSource
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.model import LanguageModel
from specjax.runs import dependencies, parts
from specjax.runs.dates import date_of
from specjax.runs.manifests import MANIFEST
from specjax.runs.provenance import environment
from specjax.utils import files, termination
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

log = logging.getLogger(__name__)


def run(config: ConfigSource, out: str | os.PathLike[str], /, **changes: object) -> Distillation:
    """Trains a draft into `out/draft`, or resumes or extends that.

    `config` is a file's name, a ConfigDict or None. `changes` override its keys: `train={"steps": 10}`
    changes that one key of the section.
    """
    path = Path(out).expanduser()
    with hosts.failing_together():
        recipe = read_recipe(config, changes)
        setup = registry.setup_for(recipe)
        data_folder = Path(recipe.data.folder or path / results.DATA).expanduser()
        if data_folder.resolve() == path.resolve():
            raise SpecjaxError("data.folder is the run's own folder; give another, or leave it unset")
    date = date_of(path / MANIFEST, data_folder / MARKER)
    with hosts.failing_together():
        sources = Sources(recipe, setup.target, date)
        corpus = None if sources.writes_prompts else sources.split()
    free = recipe.data.batch_size, recipe.train.remat, dict(setup.mesh.shape)
    hosts.require_agreement("configs", recipe.settings(), free)
    if recipe.train.rows < (ways := setup.mesh.shape["data"]):
        log.warning("train.rows is less than the mesh's data=%d, so some devices will train on nothing", ways)
    backend = setup.backend  # it may run a program on every host, so none may have left
    with hosts.failing_together():
        student = registry.choose_student(recipe, setup)
        if not (path / results.RESULTS).exists():  # a run that has ended may need no step
            room.require_room(student)
        inputs = _inputs(student, sources) | {"date": date}
    hosts.require_agreement("weights, code or data", inputs)

    # A host that left at once on SIGTERM would strand the others, so they leave together.
    in_step = termination.deferred() if jax.process_count() > 1 else contextlib.nullcontext()
    with termination.listening(), in_step, memory.explained_exhaustion(), folders.held(path, "--out"):
        folder = folders.RunFolder(path, inputs, environment(backend), _checkpoints(student).values())
        if folder.claim():
            with folders.held(data_folder, "data.folder"):
                _Run(student, folder, Store(data_folder, date)).finish(sources, corpus)
        else:
            log.warning("This run had already ended; to go on, ask for more train.steps or train.epochs")
        hosts.stop_if_terminated()
        with hosts.failing_together():
            return results.load(path)


def _checkpoints(student: Trainable) -> dict[str, Checkpoint]:
    setup = student.setup
    return {"target": setup.target} | ({"student": setup.draft} if registry.source_of(student.recipe) else {})


def _inputs(student: Trainable, sources: Sources) -> Json:
    """A run resumes only if none of this has changed."""
    recipe, own = student.recipe, student.recipe.own_parts()
    used = _checkpoints(student) | own
    return {
        "config": recipe.settings(),
        "parts": {role: parts.describe(part) for role, part in own.items()},
        "revisions": {"student": False} | {role: parts.revision(part) for role, part in used.items()},
        "dependencies": files.digest(list(map(dependencies.of_part, used.values()))),
        "data_hash": sources.digest(),
        "fields_hash": sources.digest_of_fields(),
    }


class _Run:
    def __init__(self, student: Trainable, folder: folders.RunFolder, store: Store) -> None:
        self._student, self._folder = student, folder
        self._recipe: Recipe = student.recipe
        self._teacher = LoadedTeacher(student.setup, student.taps, store, self._recipe.data.batch_size)
        self._replay = Replay(
            self._teacher, self._recipe.eval.gamma, self._teacher.features_of, student.uses_target_output
        )

    def finish(self, sources: Sources, corpus: Corpus | None) -> None:
        recipe, student, teacher = self._recipe, self._student, self._teacher
        corpus = corpus or sources.split(lambda requests: teacher.generator.answer(requests, "prompts"))
        held_out, test, examples = self._gather(corpus)
        items: list[Example | Request] = [*examples, *corpus.for_student]
        stream = Stream(items, recipe.train.length, recipe.seed, recipe.data.refresh, self._sample)
        rows = recipe.train.rows * recipe.train.accumulation
        steps = recipe.train.steps or math.ceil(recipe.train.epochs * stream.rows_in_epoch() / rows)
        trainer, extended_from = Trainer(student, teacher, steps), self._folder.begin(steps)
        initial = functools.cache(lambda: student.initial(self._initialiser_inputs(examples)))

        def measure(state: TrainState) -> dict[str, float]:
            drafter = student.drafter(state.weights())
            accepted = np.concatenate(self._replay.accepted(drafter, corpus.held_out, held_out))
            return {
                "tokens_per_round": sum(each.answer_length for each in held_out) / len(accepted),
                "first_accepted": float(np.mean(accepted > 0)),
            }

        training = Training(self._folder.path, trainer, teacher, lambda: trainer.start(initial()))
        self._training = training
        with contextlib.closing(training.metrics):
            training.run(stream, measure, extended_from)

        best = training.best_state().weights()
        start = {name: np.asarray(initial()(name), x.dtype) for name, x in student.layout.items()}
        before, after = (self._replay.accepted(student.drafter(x), corpus.test, test) for x in (start, best))
        outcome = {
            "steps": steps,
            "best_step": training.best_step(),
            "data": {
                "target": len(corpus.for_target),
                "student": len(corpus.for_student),
                "given": len(corpus.given),
            },
            "generating_seconds": round(teacher.generator.seconds, 1),
            "prompts": [
                {"category": category, "tokens": text.answer_length, "before": old, "after": new}
                for category, text, old, new in zip(corpus.categories, test, before, after, strict=True)
            ],
        }

        def write() -> None:
            export.write_draft(student, best, replace(results.load(self._folder.path), results=outcome))
            files.write_atomically(self._folder.path / results.RESULTS, files.as_line(outcome))

        hosts.on_first(write)

    def _gather(self, corpus: Corpus) -> tuple[list[Example], list[Example], list[Example]]:
        """The answers to the held-out and the test prompts, and the examples that need no student."""
        teacher, cached = self._teacher, self._recipe.data.cache_features
        evaluated = [*corpus.held_out, *corpus.test]
        requests = [*(corpus.for_target if cached else ()), *(evaluated if self._student.taps else ())]
        sampled = self._sampled_tokens(corpus) * cached
        hosts.on_first(lambda: teacher.state_disk_cost(requests, corpus.given * cached, sampled))
        answers = teacher.answer(evaluated, "held-out answers", with_features=bool(self._student.taps))
        examples = teacher.answer(corpus.for_target, "training answers", cached) + corpus.given
        if cached:
            teacher.store_features(corpus.given)
        teacher.unload_unless_needed(not cached)
        return answers[: len(corpus.held_out)], answers[len(corpus.held_out) :], examples

    def _sampled_tokens(self, corpus: Corpus) -> int:
        """The most that the student will write, with its prompts."""
        train, in_epoch = self._recipe.train, sum(len(x.prompt) + x.budget for x in corpus.for_student)
        if train.steps and in_epoch:
            return in_epoch + train.steps * train.accumulation * train.rows * train.length
        return in_epoch * math.ceil(train.epochs)

    def _initialiser_inputs(self, examples: list[Example]) -> InitialiserInputs:
        teacher, length = self._teacher, self._recipe.train.length
        if self._recipe.data.cache_features:
            return InitialiserInputs(teacher.weight, examples, teacher.features_of)
        return InitialiserInputs(
            teacher.weight, examples, lambda each: teacher.live_features_of(each, length)
        )

    @functools.cached_property
    def _student_generator(self) -> Generator:
        """Its answers lie with the checkpoints, as a resumed run has lost the weights that wrote them."""

        def load() -> LanguageModel:  # no other kind of student takes `data.student_share`
            student = cast(NetworkStudent, self._student)
            return cast(LanguageModel, student.loaded(self._training.state.weights()))

        store = Store(self._folder.path / results.CHECKPOINTS / "samples")
        return Generator(None, load, store, self._recipe.data.batch_size)

    def _sample(self, block: int, requests: list[Request]) -> list[Example]:
        generator = self._student_generator
        generator.identity = block
        fresh = [replace(each, seed=(each.seed[0], (each.seed[1] + block) % 2**32)) for each in requests]
        answers = generator.answer(fresh, "the student's answers")
        known = self._teacher.config.vocabulary
        examples = [
            Example(each.prompt + [min(token, known - 1) for token in answer], len(each.prompt))
            for each, answer in zip(fresh, answers, strict=True)
        ]
        if self._recipe.data.cache_features:
            self._teacher.store_features(examples)
        return examples
