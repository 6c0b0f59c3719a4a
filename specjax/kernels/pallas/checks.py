"""Tries a kernel beside the XLA form, once for each shape, on the chip that will run it."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from specjax.core.protocols import PyTree
from specjax.kernels.devices import untraced
from specjax.kernels.pallas.trials import Trial
from specjax.kernels.pallas.tuning import Tuner
from specjax.kernels.quantised import Quantised
from specjax.kernels.xla.backend import Backend
from specjax.utils.errors import brief

log = logging.getLogger(__name__)

TOLERANCES = {"float32": 1e-3, "bfloat16": 0.03}  # as shares of each result's largest value


@dataclass
class Checks:
    """What is known of one backend's kernels on one device."""

    kind: Callable[..., Backend]  # takes a mesh and a `variant`
    device: jax.Device
    has_peers: bool  # other processes, which trace the same programs and must compile the same too
    variants: dict[tuple, int] = field(default_factory=dict)  # by the kernel and the case that passed
    failures: dict[str, str] = field(default_factory=dict)  # by the kernel
    tuner: Tuner = field(default_factory=Tuner)

    def variant_for(self, make: Callable[..., Trial], case: tuple, choices: int) -> int | None:
        """The best of `choices` tilings, or None. A kernel that fails at one shape is tried at no other."""
        leaves = jax.tree.leaves(case, is_leaf=lambda leaf: isinstance(leaf, Quantised))
        dtype = "bfloat16" if any(getattr(leaf, "dtype", "") == "bfloat16" for leaf in leaves) else "float32"
        form = "quantised " * any(isinstance(leaf, Quantised) for leaf in leaves)
        key = (name := f"{dtype} {form}{make.__name__.replace('_', ' ')}"), case
        if name in self.failures or key in self.variants:
            return self.variants.get(key)
        log.info("Checking the %s kernel", name)
        # The time for tuning is not spent on float32, which is for testing exactness.
        choices, failure = choices if dtype == "bfloat16" and not self.has_peers else 1, None
        try:
            variant = untraced(lambda: self._checked(make(*case), key, choices, TOLERANCES[dtype]))
        except Exception as error:  # compilers and drivers raise errors of every kind
            failure = str(error) or type(error).__name__
        if self.has_peers and untraced(lambda: process_allgather(np.array(bool(failure))).any()):
            failure = failure or "it failed in another process"
        if failure:
            self.failures[name] = failure
            warning = "The %s kernel does not work on this %s (%s); using XLA, which is slower"
            log.warning(warning, name, self.device.device_kind, brief(failure))
            return None
        return self.variants.setdefault(key, variant)

    def _checked(self, trial: Trial, key: tuple, choices: int, tolerance: float) -> int:
        mesh = alone(self.device)

        def program(variant: int | str) -> Callable[..., PyTree]:
            return functools.partial(trial.run, self.kind(mesh, variant=variant))

        inputs = random_like(trial.inputs, mesh)
        variant = self.tuner.choose(key, self.device, program, inputs, choices) if trial.is_hot else 0
        require_close(jax.jit(program(variant))(*inputs), jax.jit(program("xla"))(*inputs), tolerance)
        return variant


checks_of = functools.cache(Checks)


def alone(device: jax.Device) -> Mesh:
    return Mesh(np.array([[device]]), ("data", "model"))


def random_like(shapes: PyTree, mesh: Mesh) -> PyTree:
    """Of unit variance. Bytes, which are of quantised weights, take every value that is finite in fp8."""
    leaves, structure = jax.tree.flatten(shapes)
    key = jax.device_put(jax.random.key(0), NamedSharding(mesh, PartitionSpec()))
    return jax.tree.unflatten(structure, [_noise(key, i, x.shape, x.dtype) for i, x in enumerate(leaves)])


@functools.partial(jax.jit, static_argnums=(2, 3))
def _noise(key: jax.Array, index: int, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    uniform = functools.partial(jax.random.uniform, jax.random.fold_in(key, index), shape)
    if dtype == jnp.uint8:
        codes = uniform(maxval=254).astype(dtype)
        return codes + (codes >= 127)
    return uniform(minval=0.1 if dtype == jnp.float8_e8m0fnu else -(3**0.5), maxval=3**0.5).astype(dtype)


def require_close(ours: PyTree, theirs: PyTree, tolerance: float) -> None:
    """The error is a share of each result's largest value. A NaN fails."""
    pairs = zip(*(map(np.float32, jax.tree.leaves(each)) for each in (ours, theirs)), strict=True)
    error = np.max([np.abs(a - b).max() / max(np.abs(b).max(), 1e-30) for a, b in pairs])
    if not error <= tolerance:
        raise ArithmeticError(f"it is off by {error:.1%}")
