"""Training beside a decoder: its draft as the student, and its target as the teacher."""

import copy
import functools
import operator
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32

from specjax.api.decoder import Decoder
from specjax.api.prompts import as_list, token_ids
from specjax.core.protocols import Drafter
from specjax.distill.batches import Example
from specjax.distill.config import read_distill_config
from specjax.distill.students import registry
from specjax.distill.students.base import Trainable
from specjax.distill.students.protocol import Student, changed
from specjax.distill.teacher import Teacher, TeacherParams
from specjax.drafters.wrapped import WrappedDrafter
from specjax.engine import hosts
from specjax.engine.reader import Chunk, Reader
from specjax.engine.runner import ModelRunner
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.config import EMBEDDING, OUTPUT
from specjax.models.model import LanguageModel
from specjax.models.network import Network
from specjax.utils.errors import ContextError, SpecjaxError
from specjax.utils.values import checked_number, choice

_OF_TRAIN = "loss", "temperature", "decay", "rows", "length", "embeddings", "dtype", "remat"
_OPTIONS = "student", "layers", "seed", "head", "block", *_OF_TRAIN


def _require_decoder(decoder: object) -> None:
    if not isinstance(decoder, Decoder):
        raise SpecjaxError(f"the decoder is {decoder!r:.80}; give what specjax.load returned")


def _as_assigned(checkpoint: Checkpoint, drafter: Drafter) -> Checkpoint:
    """It reads as the drafter's params if those were assigned by hand, and else as its unrounded files."""
    params, inner = drafter.params, drafter.inner if isinstance(drafter, WrappedDrafter) else drafter
    network = copy.copy(getattr(inner, "model", None))
    if not isinstance(network, Network):
        return checkpoint
    if all(map(operator.is_, *map(jax.tree.leaves, (params, network.params)))):
        return checkpoint
    network.params, held = params, network.stored_shapes()

    def weights(*arguments: Any) -> SimpleNamespace:
        stored = checkpoint.weights(*arguments)

        def read(name: str) -> np.ndarray:
            weight = np.array(stored.read(name))
            if name in held and jnp.issubdtype(weight.dtype, jnp.floating):
                weight = weight.astype(np.float32)
                weight[: held[name][0]] = _on_host(network.weight(name))  # `draft_vocabulary` keeps few rows
            return weight

        return SimpleNamespace(read=read, borrowed=getattr(stored, "borrowed", {}))

    edited = copy.copy(checkpoint)
    edited.weights = weights  # type: ignore[method-assign, assignment]
    return edited


def _on_host(weight: Array | np.ndarray) -> np.ndarray:
    return hosts.to_host(weight) if isinstance(weight, jax.Array) else weight


def student_of(decoder: Decoder, options: Mapping[str, Any]) -> Trainable:
    _require_decoder(decoder)
    setup, changes = decoder._setup, {}
    for key, value in options.items():
        changes[f"train.{key}" if choice("an option of Trainer", key, _OPTIONS) in _OF_TRAIN else key] = value
    if "student" not in changes:
        if setup.draft is setup.target or not isinstance(setup.draft, Checkpoint | Student):
            what = "the target's own copy" if setup.draft is setup.target else type(setup.draft).__name__
            raise SpecjaxError(
                f"the decoder's draft is {what}, which cannot be trained; load it with a model, a head, "
                "a block draft or a Student, or start a new head with student='eagle3'"
            )
        if isinstance(setup.draft, Checkpoint):
            setup = copy.copy(setup)
            setup.draft = _as_assigned(setup.draft, decoder.drafter)
        given = setup.draft if isinstance(setup.draft, Student) else setup.draft.name
        changes["student"] = f"./{given}" if str(given) in registry.FROM_SCRATCH else given  # a folder's name
    config = read_distill_config({"dtype": jnp.dtype(setup.dtype).name}, changes)
    if "student" in options:
        setup = setup._changed({"draft": registry.source_of(config), "gamma": config.eval.gamma})
    return registry.choose_student(config, setup)


def drafting_with(decoder: Decoder, draft: Drafter | Checkpoint) -> Decoder:
    wrapper = decoder._setup._wrapper
    return decoder.using(draft=changed(wrapper, inner_name=draft) if wrapper else draft)


def _taps(chunk: Chunk) -> Float32[Array, "N F"]:
    return jnp.asarray(chunk.features, jnp.float32)[0]


def _taps_and_hidden(chunk: Chunk) -> Float32[Array, "N F"]:
    found = [chunk.hidden] if chunk.features is None else [chunk.features, chunk.hidden]
    return jnp.concatenate(found, -1, jnp.float32)[0]


def _read(runner: ModelRunner, reader: Reader, text: tuple[int, ...]) -> Float[np.ndarray, "T-1 F"]:
    with runner.runtime.lock:
        chunks = reader(list(text[:-1]), list(text[1:]))
        return np.concatenate([found[places >= 0] for found, places in chunks])


class LiveTeacher(Teacher):
    """For one step. The target runs as it does in decoding, so training needs no second copy of it."""

    def __init__(self, decoder: Decoder, student: Trainable) -> None:
        _require_decoder(decoder)
        ours, its = student.setup, decoder._setup
        if (its.target.config, its.mesh, its.dtype) != (ours.target.config, ours.mesh, ours.dtype):
            raise SpecjaxError(
                "the decoder has another target's shape, mesh or dtype than the trainer; "
                "give one that came from the first by `using` or `step`"
            )
        super().__init__(its, student.taps)
        self._runner, self._student = decoder._runner, student
        reader = Reader(self._runner, _taps_and_hidden if self.is_own else _taps, self.layers)
        self._places: dict[int, tuple[tuple[int, ...], int]] = {}  # of each example: its text, and its start
        # A long text's windows mostly come together. A cached method would be a cycle, and keep old weights.
        self._features = functools.lru_cache(8)(functools.partial(_read, self._runner, reader))

    def weight(self, name: str) -> np.ndarray:
        target = cast(LanguageModel, self._runner.loop.target)
        return _on_host(target.weight(EMBEDDING if name == OUTPUT and target.is_tied else name))

    def params(self) -> TeacherParams:
        return TeacherParams(
            self._runner.params.target if self.is_own else self.top(self._student.dtype), None
        )

    def examples(self, texts: object, prompt_lengths: object, length: int) -> list[Example]:
        """A text that is longer than a row goes in windows that overlap by half. Each token counts once."""
        if not (listed := as_list(texts)):
            raise SpecjaxError(f"texts is {texts!r:.80}; give a list of texts, each a list of token ids")
        if (prompts := as_list(prompt_lengths)) is not None and len(prompts) != len(listed):
            raise SpecjaxError(
                f"there are {len(prompts)} prompt_lengths for {len(listed)} texts; give one each"
            )
        examples, length = [], min(length, getattr(self._student, "config", self.config).context)
        for number, (given, prompt) in enumerate(
            zip(listed, prompts or [prompt_lengths] * len(listed), strict=True), 1
        ):
            try:
                text = self._checked(given)
                done = max(checked_number("its prompt length", prompt, (True, 0, len(text))), 1)
            except SpecjaxError as error:
                raise type(error)(f"text {number}: {error}") from None
            while done < len(text):
                start = max(min(done - length // 2, len(text) - length - 1), 0)
                examples.append(Example(text[start : start + length + 1], done - start))
                self._places[id(examples[-1])], done = (text, start), start + length + 1
        if not examples:
            raise SpecjaxError("no text has a token after its prompt; give each prompt with its answer")
        hosts.require_agreement("texts", examples)
        return examples

    def _checked(self, text: object) -> tuple[int, ...]:
        if (ids := as_list(text)) is None:
            raise SpecjaxError(f"it is {text!r:.80}; give a list of token ids")
        if len(ids) - 1 > self.config.context:
            raise ContextError(
                f"its {len(ids):,} tokens exceed the context of {self.config.context:,}; shorten it"
            )
        return tuple(token_ids(ids, self.config.vocabulary))

    def features_of(self, example: Example, length: int = 0) -> Float[np.ndarray, "T-1 F"]:
        """The target reads the whole text, whatever part of it the example is."""
        text, start = self._places[id(example)]
        return self._features(text)[start : start + example.size]

    live_features_of = features_of
