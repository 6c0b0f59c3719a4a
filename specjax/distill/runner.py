"""From a config to a measured draft."""

import contextlib
import functools
import logging
import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax.api.loading import network
from specjax.distill import export, folders, results
from specjax.distill.answers import Generator
from specjax.distill.batches import Example, Stream
from specjax.distill.config import NEW_HEAD, read_recipe
from specjax.distill.corpus import Corpus, Sources
from specjax.distill.replay import Replay
from specjax.distill.results import Distillation
from specjax.distill.store import Store
from specjax.distill.students.eagle import Arrays, InitialiserInputs, Student, choose_student
from specjax.distill.teacher import LoadedTeacher
from specjax.distill.trainer import Trainer, TrainState
from specjax.distill.training import Training
from specjax.engine import memory
from specjax.engine.request import Request
from specjax.study.provenance import environment
from specjax.utils import files, termination
from specjax.utils.errors import SpecjaxError

log = logging.getLogger(__name__)


def run(config: Any, out: str | os.PathLike[str], /, **changes: Any) -> Distillation:
    """Trains a draft into `out/draft`, or resumes that. `config` is a file's name, a ConfigDict or None.

    `changes` override its keys: `train={"steps": 10}` changes that one key of the section.
    """
    recipe, folder = read_recipe(config, changes), Path(out).expanduser()
    if jax.process_count() > 1:
        raise SpecjaxError("training runs on one host; start a single process")
    student = choose_student(recipe)
    setup, sources = student.setup, Sources(recipe, student.setup.target)
    corpus = None if sources.writes_prompts else sources.split()
    revisions = {
        "target": setup.target.revision(),
        "student": recipe.student != NEW_HEAD and setup.draft.revision(),
    }
    inputs = {"config": recipe.settings(), "revisions": revisions, "data_hash": sources.digest()}
    data_folder = Path(recipe.data.folder or folder / folders.DATA).expanduser()
    if data_folder.resolve() == folder.resolve():
        raise SpecjaxError("data.folder is the run's own folder; give another, or leave it unset")

    with termination.listening(), memory.explained_exhaustion(), files.sole_writer(folder):
        folders.claim(folder, inputs, environment(setup.backend))
        if folders.has_work_left(folder):
            with files.sole_writer(data_folder, "data.folder"):
                _Run(student, folder, Store(data_folder)).finish(sources, corpus)
        else:
            log.warning("This run had already ended; to train again, choose another --out")
        return results.load(folder)


class _Run:
    def __init__(self, student: Student, folder: Path, store: Store) -> None:
        self._student, self._folder = student, folder
        self._recipe = student.recipe
        self._teacher = teacher = LoadedTeacher(
            student.setup, student.taps, store, self._recipe.data.batch_size
        )
        self._replay = Replay(
            teacher.config, teacher.model.logit_width, self._recipe.eval.gamma, teacher.features_of
        )

    def finish(self, sources: Sources, corpus: Corpus | None) -> None:
        recipe, student, teacher = self._recipe, self._student, self._teacher
        corpus = corpus or sources.split(lambda requests: teacher.generator.answer(requests, "prompts"))
        held_out, test, examples = self._gather(corpus)
        stream = Stream(
            [*examples, *corpus.for_student],
            recipe.train.length,
            recipe.seed,
            recipe.data.refresh,
            self._sample,
        )
        rows = recipe.train.rows * recipe.train.accumulation
        trainer = Trainer(
            student,
            teacher,
            recipe.train.steps or math.ceil(recipe.train.epochs * stream.rows_in_epoch() / rows),
        )
        initial = functools.cache(lambda: student.initial(self._initialiser_inputs(examples)))

        def measure(state: TrainState) -> dict[str, float]:
            accepted = np.concatenate(
                self._replay.accepted(self._draft(_weights(state)), corpus.held_out, held_out)
            )
            tokens = sum(len(each.tokens) - each.prompt_length for each in held_out)
            return {
                "tokens_per_round": tokens / len(accepted),
                "first_accepted": float(np.mean(accepted > 0)),
            }

        self._training = training = Training(self._folder, trainer, teacher, lambda: trainer.start(initial()))
        with contextlib.closing(training.journal):
            training.run(stream, measure)

        best = _weights(training.best_state())
        start = {
            name: np.asarray(initial()(name), abstract.dtype) for name, abstract in student.layout.items()
        }
        before, after = (
            self._replay.accepted(self._draft(weights), corpus.test, test) for weights in (start, best)
        )
        outcome = {
            "steps": trainer.steps,
            "best_step": training.best_step(),
            "data": {
                "target": len(corpus.for_target),
                "student": len(corpus.for_student),
                "given": len(corpus.given),
            },
            "generating_seconds": round(teacher.generator.seconds, 1),
            "prompts": [
                {
                    "category": category,
                    "tokens": len(text.tokens) - text.prompt_length,
                    "before": old,
                    "after": new,
                }
                for category, text, old, new in zip(corpus.categories, test, before, after, strict=True)
            ],
        }
        export.write_draft(student, self._rounded(best), replace(results.load(self._folder), results=outcome))
        files.write_atomically(self._folder / results.RESULTS, files.as_line(outcome))

    def _gather(self, corpus: Corpus) -> tuple[list[Example], list[Example], list[Example]]:
        """The answers to the held-out and the test prompts, and the examples that need no student."""
        teacher, cached = self._teacher, self._recipe.data.cache_features
        evaluated = [*corpus.held_out, *corpus.test]
        requests = [*(corpus.for_target if cached else ()), *(evaluated if self._student.taps else ())]
        teacher.state_disk_cost(requests, corpus.given * cached, self._sampled_tokens(corpus) * cached)
        answers = teacher.answer(evaluated, "held-out answers", keep_features=bool(self._student.taps))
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
        teacher = self._teacher
        features_of: Callable = teacher.features_of
        if not self._recipe.data.cache_features:
            features_of = functools.partial(teacher.live_features_of, length=self._recipe.train.length)
        return InitialiserInputs(teacher.weight, examples, features_of)

    @functools.cached_property
    def _student_generator(self) -> Generator:
        """Its answers lie with the checkpoints, as a resumed run has lost the weights that wrote them."""
        folder = self._folder / folders.CHECKPOINTS / "samples"
        with files.explained_writing(folder):
            folder.mkdir(exist_ok=True)

        def load() -> Any:
            return self._draft(_weights(self._training.state))

        return Generator(None, load, Store(folder), self._recipe.data.batch_size)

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

    def _rounded(self, weights: Arrays) -> Arrays:
        """As they are exported, so that what is measured is what users get."""
        finished, dtype = self._student.finished(weights), jnp.dtype(self._recipe.dtype)
        return {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in finished.items()}

    def _draft(self, weights: Arrays) -> Any:
        model = network(self._student.config, self._recipe.dtype, self._student.setup.backend, False)
        model.load_weights(self._rounded(weights).__getitem__)
        return model


def _weights(state: TrainState) -> Arrays:
    # Copies: on a CPU, a view would keep the next step from reusing the state's memory.
    return {name: np.array(weight) for name, weight in (state.trained | state.frozen).items()}
