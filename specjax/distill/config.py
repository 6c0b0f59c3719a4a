"""A distillation's config, checked and frozen. docs/reference/configs.md is made from it."""

import inspect
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict
from pydantic import ValidationInfo, field_validator

from specjax.api.defaults import DEFAULT_TARGET
from specjax.distill import losses
from specjax.distill.batches import BatchShape
from specjax.distill.students.protocol import Student
from specjax.inputs import config_files, schema
from specjax.inputs.config_files import ConfigSource
from specjax.inputs.prompt_files import OnError
from specjax.inputs.schema import Config, Count, Flag, Maybe, Positive, Share, Text, number, whole
from specjax.runs import parts
from specjax.utils import user_code, values
from specjax.utils.errors import SpecjaxError, brief

log = logging.getLogger(__name__)

NEW_HEAD = "eagle3"
OPTIMISER = optax.GradientTransformation | optax.MultiSteps
OWN = "your own"  # in a manifest, for an optimiser or a schedule
# A run may go on with other values of these, as they do not change its result.
_FREE_KEYS = {"mesh", "data.batch_size", "data.folder", "train.remat", "train.save_minutes"}
_FILE_OF_COLUMN = {
    "data.column": "data.prompts",
    "data.given_column": "data.given",
    "data.answer_column": "data.given",
    "eval.column": "eval.prompts",
}
# Keys that only some students take, by how they start, and the `student` that takes them.
_STUDENT_KEYS = {
    ("layers", "data.student_share", "train.embeddings"): "a model",
    ("head.",): NEW_HEAD,
    ("block.",): "dflash or dspark",
}
_AUTO_LOSSES = {"dflash": "cross_entropy", "dspark": "dspark"}  # any other student's is the forward KL


def _layers(key: str, value: object) -> tuple[int, ...]:
    layers = tuple(values.checked_number(key, item, (True, 0, 2**31)) for item in values.listed(key, value))
    if list(layers) != sorted(set(layers)):
        raise SpecjaxError(f"{key} is {value!r:.80}; give layer numbers in rising order, each once")
    return layers


Layers = Annotated[tuple[int, ...], schema.check(_layers)]
Size = Annotated[int, whole(1, 2**16)]
Temperature = Annotated[float, number(0, 100)]


class HeadOptions(Config):
    """Of an EAGLE-3 head, for a target of L layers.

    Attributes:
        taps: The layers whose inputs it reads, where L is the last one's output. None is 2, L // 2, L - 3,
            or 0 and L if L is under 7.
        vocabulary: The size of its vocabulary, which holds the commonest tokens in the answers.
        kv_heads: Its key-value heads. None is the target's number.
        unroll: Drafts in a row that are trained, each from the head's own last features.
    """

    taps: Maybe[Layers] = None
    vocabulary: Annotated[int, whole(2)] = 32_000
    kv_heads: Maybe[Count] = None
    unroll: Annotated[int, whole(1, 16)] = 3


class BlockOptions(Config):
    """Of a block draft. None is the published value, or the target's own size.

    Attributes:
        taps: As for a head. None is five, evenly spaced.
        layers, mlp, kv_heads: Its number of layers, its MLP's width, and its key-value heads.
        size: Positions in a block: 16 for DFlash, which drafts one fewer, and 7 for DSpark.
        vocabulary: The size of a reduced vocabulary of the commonest tokens, which makes a step much cheaper.
            Where the text has another token, only the confidence head learns.
        mask_token: The token whose embedding stands for a mask. None is the last id.
        markov_rank: Of DSpark's Markov head. None is 256.
        anchors: The most blocks in a row. Memory and time grow with it, even for unused ones.
        decay: Draft k weighs exp(-(k - 1) / decay). None is 4 up to size 8, 5 at 10, and 7 from 16.
    """

    taps: Maybe[Layers] = None
    layers: Annotated[int, whole(1, 64)] = 5
    size: Maybe[Annotated[int, whole(2, 64)]] = None
    mlp: Maybe[Count] = None
    kv_heads: Maybe[Count] = None
    vocabulary: Maybe[Annotated[int, whole(2)]] = None
    mask_token: Maybe[Annotated[int, whole(0)]] = None
    markov_rank: Maybe[Size] = None
    anchors: Size = 512
    decay: Maybe[Positive] = None


class DataOptions(Config):
    """What the student trains on.

    Attributes:
        prompts, column: A file of prompts, of which first turns are used, and its column or template.
        given, given_column, answer_column: A file of conversations or text, and its columns. Given alone, it
            is the only data unless `count` is set.
        on_error: "skip" leaves out bad records, in `eval.prompts` too.
        count: Prompts to train on. None is all, or 512 that the target writes.
        student_share, refresh: The share of them that a student model answers, and the examples after which
            it samples afresh.
        max_new_tokens, temperature, batch_size: For generating the answers.
        cache_features: Store the target's features, in place of running it in each step. Takes disk space.
        folder: Keeps answers and features. Runs can use one in turn. None is `data` in the run's folder.
    """

    prompts: Maybe[Text] = None
    column: Maybe[Text] = None
    given: Maybe[Text] = None
    given_column: Maybe[Text] = None
    answer_column: Maybe[Text] = None
    on_error: OnError = "raise"
    count: Maybe[Count] = None
    student_share: Share = 0.0
    refresh: Count = 256
    max_new_tokens: Count = 128
    temperature: Temperature = 0.0
    cache_features: Flag = False
    batch_size: Size = 24
    folder: Maybe[Text] = None


class TrainOptions(Config):
    """How it trains. Weights and the optimiser's state are float32.

    Attributes:
        loss: A built-in loss's name, or a function. "auto" is "forward_kl", but "cross_entropy" for DFlash,
            and for DSpark "dspark": 0.1 of cross-entropy and 0.9 of the L1 distance. A confidence head adds
            its cross-entropy against the sum of min(p, q).
        temperature: Of both distributions in the loss.
        decay: A draft's weight over that of the one before. None is 0.8, or follows `block.decay`.
        epochs, steps: The length of training. `steps`, if set, takes the place of `epochs`.
        accumulation, rows, length: A step has `accumulation` batches of `rows` by `length` tokens. Examples
            are packed. Longer answers are cut, and longer prompts left out.
        optimiser: "adamw", "muon", an optax optimiser, or a function that makes one and may take
            `learning_rate`. It gets flat weights, and the loss as `value`, but cannot evaluate the loss. A
            run resumes only if it traces to the same computation.
        learning_rate, warmup: It rises for that share of the steps, and falls along a cosine to a twentieth.
            It may also be an optax schedule.
        weight_decay, clip: For "adamw" and "muon" alone; and the bound on the gradient's norm.
        embeddings: Also train the output layer, and a model's embedding.
        dtype: Of the matmuls. "auto" is bfloat16, but float32 on a CPU without our kernels.
        remat: Recompute each layer for the gradient, to save memory.
        save_minutes: The longest time between checkpoints.
    """

    loss: losses.Loss = "auto"  # type: ignore[assignment]
    temperature: Annotated[float, number(0.01, 100)] = 1.0
    decay: Maybe[Share] = None
    epochs: Positive = 2.0
    steps: Maybe[Count] = None
    rows: Size = 2
    length: Annotated[int, whole(8, 2**17)] = 512
    accumulation: Size = 1
    optimiser: Any = "adamw"  # a name, an optax optimiser, or a function that makes one
    learning_rate: Any = 3e-4  # the peak, or an optax schedule
    warmup: Share = 0.05
    weight_decay: Annotated[float, number(0, 100)] = 0.0
    clip: Positive = 1.0
    embeddings: Flag = False
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    remat: Flag = True
    save_minutes: Annotated[float, number(0, 1e9)] = 10.0

    @field_validator("loss", mode="before")
    @classmethod
    def _loss(cls, loss: object, info: ValidationInfo) -> losses.Loss:
        loss = user_code.resolve("train.loss", loss, Callable, _folder(info))
        if isinstance(loss, str):
            return losses.LOSSES[values.choice("train.loss", loss, losses.LOSSES)]
        if not callable(loss):
            raise SpecjaxError(f"train.loss is {loss!r:.80}; give a name, or a function of logp and logq")
        return loss

    @field_validator("optimiser", mode="before")
    @classmethod
    def _optimiser(cls, given: object, info: ValidationInfo) -> object:
        found = _named(given, info)
        if isinstance(found, OPTIMISER) or callable(found):
            return found
        if isinstance(found, str):
            return values.choice("train.optimiser", found, ("adamw", "muon"))
        raise SpecjaxError(f"train.optimiser is {found!r:.80}; give adamw, muon or an optax optimiser")

    @field_validator("learning_rate", mode="before")
    @classmethod
    def _learning_rate(cls, given: object, info: ValidationInfo) -> object:
        if not callable(found := _named(given, info)):
            return float(values.checked_number("train.learning_rate", found, (False, 0, 1e38)))
        try:
            jax.eval_shape(lambda step: jnp.asarray(found(step), float).reshape(()), 0)
        except Exception as error:  # users' code can raise anything
            cause = f"train.learning_rate failed with {type(error).__name__}: {brief(error)}"
            raise SpecjaxError(f"{cause}; give a number, or a JAX function from the step to one") from error
        return found

    @property
    def takes_rate(self) -> bool:
        """Is the optimiser made with `learning_rate`? If not, it has its own."""
        rule = self.optimiser
        return isinstance(rule, str) or (
            callable(rule) and "learning_rate" in inspect.signature(rule).parameters
        )

    @property
    def batch_shape(self) -> BatchShape:
        return BatchShape(self.accumulation, self.rows, self.length)


class EvalOptions(Config):
    """How the gain is measured.

    Attributes:
        held_out, times: Prompts that choose the best checkpoint, and how often they are decoded.
        gamma, temperature, max_new_tokens: How they and the test prompts are decoded.
        prompts: The test prompts of the final table. With none, `held_out` more are set aside.
        column, rename, per_category: As for an experiment.
        focus: A category that is used whole, and that the verdict is about.
    """

    held_out: Annotated[int, whole(2)] = 32
    times: Count = 6
    gamma: Annotated[int, whole(1, 64)] = 4
    temperature: Temperature = 0.0
    max_new_tokens: Count = 128
    prompts: Maybe[Text] = None
    column: Maybe[Text] = None
    rename: schema.Renaming = None  # type: ignore[assignment]
    per_category: schema.CountOrAll = None
    focus: Maybe[Text] = None


class DistillConfig(Config):
    """A run resumes with another `mesh`, `data.folder`, `data.batch_size`, `train.remat` or `save_minutes`.

    Attributes:
        target: A hub id or a folder.
        student: "eagle3", "dflash", "dspark", "mtp", a draft's hub id or folder, or a `Student`.
        target_weights: "int8" or "int4" makes the quantised target the teacher.
        layers: Cuts a model down to these layers, counted from 0.
        dtype, mesh: As for `load`. `dtype` is also that of the exported draft.
        seed: For the split, sampling, the data's order and a new draft's weights.
    """

    target: Text = DEFAULT_TARGET
    student: str | Student = NEW_HEAD
    layers: Maybe[Layers] = None
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    target_weights: Literal["full", "int8", "int4"] = "full"
    mesh: schema.MeshSizes = None
    seed: Annotated[int, whole(0, 2**31)] = 0
    head: HeadOptions
    block: BlockOptions
    data: DataOptions
    train: TrainOptions
    eval: EvalOptions
    _beside: Path = Path()

    @field_validator("student", mode="before")
    @classmethod
    def _student(cls, student: object, info: ValidationInfo) -> str | Student:
        student = user_code.resolve("student", student, Student, _folder(info))
        if not isinstance(student, str | os.PathLike | Student):
            raise SpecjaxError(
                f"student is {student!r:.80}; give {NEW_HEAD}, dflash, dspark, mtp, a model or a Student()"
            )
        return student if isinstance(student, Student) else values.text("student", student)

    @field_validator("train", mode="before")
    @classmethod
    def _train(cls, train: object, info: ValidationInfo) -> object:
        if isinstance(train, Mapping) and train.get("loss") == "auto":
            return {**train, "loss": _AUTO_LOSSES.get(str(info.data.get("student")), "forward_kl")}
        return train

    @property
    def folder(self) -> Path:
        """The config file's."""
        return self._beside

    def own_parts(self) -> dict[str, object]:
        """The user's student and loss, if there are any."""
        found: dict[str, object] = {"student": self.student} if isinstance(self.student, Student) else {}
        return found | ({} if self.train.loss in losses.LOSSES.values() else {"loss": self.train.loss})

    def _dotted(self) -> Iterator[tuple[str, Any, Any]]:
        """Each key, with its value and its default."""
        for name, default in self.defaults().items():
            if isinstance(value := getattr(self, name), Config):
                yield from ((f"{name}.{key}", each, default[key]) for key, each in value)
            else:
                yield name, value, default

    def changed_keys(self) -> list[str]:
        return [key for key, value, default in self._dotted() if value not in (default, ())]

    def require_keys_for(self, student: str, *taken: str) -> None:
        """Refuses any key of other students. `student` describes this one, which takes the keys `taken`."""
        for key, (starts, other) in itertools.product(self.changed_keys(), _STUDENT_KEYS.items()):
            if key.startswith(starts) and not key.startswith(taken):
                raise SpecjaxError(
                    f"{key} is set, but the student is {student}; unset it, or set student to {other}"
                )

    def settings(self) -> dict[str, Any]:
        """What a run's folder is known by, under dotted keys."""
        found = {key: value for key, value, _ in self._dotted() if key not in _FREE_KEYS}
        found["train.loss"] = parts.name_of(self.train.loss)
        found |= {
            key: OWN
            for key in ("train.optimiser", "train.learning_rate")
            if not isinstance(found[key], str | float)
        }
        found["student"] = self.student if isinstance(self.student, str) else parts.name_of(self.student)
        if isinstance(self.student, Student) and self.student.params is not None:
            found["student_is_loaded"] = True
        return found


def _folder(info: ValidationInfo) -> Path:
    return (info.context or {}).get("folder", Path())


def _named(given: object, info: ValidationInfo) -> object:
    """What `FILE.py:NAME` names, and not what calling that would give."""
    is_code = isinstance(given, str) and user_code.names_code(given)
    return user_code.import_object(str(given), _folder(info)) if is_code else given


def default_config() -> ConfigDict:
    """Every key with its default. A config's `get_config` changes some, and returns it."""
    return DistillConfig.default_config()


def read_distill_config(source: ConfigSource, changes: Mapping[str, Any]) -> DistillConfig:
    folder, given = config_files.folder_and_values(source)
    if "draft" in given:
        raise SpecjaxError(
            "the config has the key 'draft', as those of `specjax run` do; here it is 'student'"
        )
    config = DistillConfig.read(given, changes, folder=folder)
    config._beside = folder
    if config.eval.prompts is None and (config.eval.focus or config.eval.per_category or config.eval.rename):
        raise SpecjaxError("eval.focus, per_category and rename choose from a file; name it in eval.prompts")
    if config.block.decay and config.train.decay is not None:
        raise SpecjaxError("block.decay and train.decay both weigh a block's drafts; unset one")
    settings = config.settings()
    for key, file in _FILE_OF_COLUMN.items():
        if settings[key] and not settings[file]:
            others = [other for other, its in _FILE_OF_COLUMN.items() if settings[its]]
            remedy = f"name that file{f', or use {others[0]}' if others else ''}"
            raise SpecjaxError(f"{key} is a column of {file}, which is not set; {remedy}")
    # These change no result, and a config that is shared between runs may have them.
    data = config.data
    idle = {} if data.student_share else {"data.refresh": "data.student_share is 0"}
    if data.given and not data.prompts and data.count is None:
        idle |= dict.fromkeys(("data.max_new_tokens", "data.temperature"), "all the training data is given")
    if callable(config.train.learning_rate):
        idle["train.warmup"] = "train.learning_rate is a schedule"
    if not isinstance(config.train.optimiser, str):
        unused = (
            "train.weight_decay",
            *(() if config.train.takes_rate else ("train.learning_rate", "train.warmup")),
        )
        idle |= dict.fromkeys(unused, "train.optimiser has its own")
    for key in filter(idle.__contains__, config.changed_keys()):
        log.warning("%s is not used, as %s", key, idle[key])
    return config
