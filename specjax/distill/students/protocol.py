"""The public base of a drafter that `specjax distill` can train, and the folder that it is saved in."""

import copy
import os
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int, Key
from safetensors import SafetensorError
from safetensors.numpy import load_file

from specjax.core.protocols import Drafter, PyTree
from specjax.utils import files
from specjax.utils.errors import SpecjaxError, brief

FORMAT = {"format": "specjax-student", "format_version": 1}
CONFIG, WEIGHTS = "config.json", "model.safetensors"
S = TypeVar("S", bound=Drafter)


@dataclass(frozen=True)
class TrainingBatch:
    """At each place, what a drafter would have if the text ended there. A row holds several texts."""

    tokens: Int[Array, "B N"]
    positions: Int[Array, "B N"]  # from 0 in each text
    features: Float32[Array, "B N F"]  # the `taps` at the token before, the last that the target read
    final_norm: Callable[[Float32[Array, "B N H"]], Float32[Array, "B N H"]]  # the target's


class Student(Drafter):
    """A drafter that can be trained. Its `taps` may count from the end: -1 is the last layer's output.

    Its floats are trained and saved in float32, and every device holds them all. Its name and public
    attributes go into the manifest and the model card.
    """

    @abstractmethod
    def init_params(self, key: Key[Array, ""], hidden: int, vocabulary: int) -> PyTree:
        """Weights to start from, as a dict of arrays, which may be nested. The sizes are the target's."""

    @abstractmethod
    def predict(self, params: PyTree, batch: TrainingBatch) -> Float[Array, "B N K H"]:
        """For each place, the hidden states of the K drafts that would follow its token."""

    def output_layer(self, params: PyTree) -> Float[Array, "V H"] | None:
        """The matrix that turns those into logits of the first V tokens, if it is not the target's."""
        return None

    def load(self, folder: str | os.PathLike[str]) -> Self:
        """A copy of this student, with the weights that `specjax distill` saved in a run's `draft` folder.

        Given as `student`, it trains on from them. The folder holds no code.
        """
        path = Path(folder).expanduser()
        if not (path / CONFIG).is_file():
            raise SpecjaxError(f"{str(path)!r} has no {CONFIG}; give the `draft` folder of a run that ended")
        config = files.require_format(path / CONFIG, FORMAT)
        try:
            shapes = abstract_params(self, config["hidden"], config["vocabulary"])
            taps, trained_as = tuple(map(int, config["taps"])), signature(config["student"])
            weights = load_file(path / WEIGHTS)
        except (KeyError, TypeError, ValueError, AttributeError, OSError, SafetensorError) as error:
            raise SpecjaxError(f"{str(path)!r} cannot be read ({brief(error)}); restore it") from None
        if cause := misfit(weights, shapes):
            raise SpecjaxError(f"{str(path)!r} has {cause}; it was trained as {trained_as:.200}")
        return with_weights(self, taps, shapes, weights)


def misfit(params: PyTree, shapes: PyTree) -> str | None:
    """The first weight that is missing, left over or of another shape."""
    found, wanted = ({name: np.shape(x) for name, x in flattened(each).items()} for each in (params, shapes))
    for name in sorted(found.keys() | wanted.keys()):
        if found.get(name) != wanted.get(name):
            has, needs = found.get(name, "nothing"), wanted.get(name, "nothing")
            return f"{has} for the weight {name!r:.80}, and this student needs {needs}"
    return None


def abstract_params(student: Student, hidden: int, vocabulary: int) -> PyTree:
    return jax.eval_shape(lambda: student.init_params(jax.random.key(0), hidden, vocabulary))


def flattened(params: PyTree) -> dict[str, PyTree]:
    leaves = jax.tree.leaves_with_path(params)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def nested(shapes: PyTree, weights: Mapping[str, Array | np.ndarray]) -> PyTree:
    """Flattened weights, in the structure and the types of `shapes`."""
    leaves = [weights[name].astype(abstract.dtype) for name, abstract in flattened(shapes).items()]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def with_weights(student: S, taps: tuple[int, ...], shapes: PyTree, weights: Mapping[str, np.ndarray]) -> S:
    return changed(student, taps=taps, params=jax.tree.map(jnp.asarray, nested(shapes, weights)))


def changed(student: S, **attributes: object) -> S:
    """A copy, even of a frozen dataclass."""
    other = copy.copy(student)
    vars(other).update(attributes)
    return other


def signature(described: Mapping[str, PyTree]) -> str:
    """What `parts.describe` gives, as in `Medusa(heads=3)`."""
    settings = ", ".join(f"{name}={value!r}" for name, value in described["settings"].items())
    return f"{described['kind']}({settings})"
