"""Tries each kernel on a small input beside the XLA form, once, on the card that will run it."""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from specjax.core import trees
from specjax.core.protocols import PyTree
from specjax.kernels.protocols import Backend, Matrix
from specjax.kernels.quantised import quantise
from specjax.kernels.topologies import compile_with_host_waits
from specjax.kernels.xla.backend import ONE_GRAPH, XlaBackend
from specjax.utils.errors import brief

log = logging.getLogger(__name__)

Check = Callable[..., PyTree]  # from a backend and a case, to results
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.03}  # as shares of each result's largest value


def _normal(*shape: int, seed: int = 0) -> jax.Array:
    return jax.random.normal(jax.random.key(sum(shape) + seed), shape)


def normalisation(backend: Backend) -> PyTree:
    return [backend.normalise(_normal(2, 3, 600), _normal(600), bias, 1e-5) for bias in (None, _normal(600))]


def product(backend: Backend, dtype: np.dtype, bits: int) -> PyTree:
    """Large enough for the tiles of a real model's step and of its prefill, and to fill their pipelines."""
    weight = _normal(4096, 1024).astype(dtype)

    def matrix(first: int, outputs: int) -> Matrix:
        part = weight[first : first + outputs] / 32
        return Matrix(quantise(part, bits) if bits else part, outputs)

    (few, live), (many, all_live) = ((_normal(1, rows, 1024), jnp.ones((1, rows), bool)) for rows in (3, 500))
    return [
        backend.linear(few, [matrix(0, 4096), matrix(0, 4090)], live),
        backend.gated_linear("silu", few, matrix(0, 4095), matrix(1, 4095), live),
        backend.add_linear(_normal(1, 500, 4096), many, matrix(0, 4096), all_live),
    ]


def attention(backend: Backend, dtype: np.dtype, dim: int) -> PyTree:
    """A prompt, a tree that crosses into the second stretch, and a step after its accepted path."""
    cache, results = backend.init_cache(1, 2, 320, dim, dtype), []
    tree = jnp.array([253]), trees.ancestry(jnp.array([[0, 0, 2, 1, 3]]))
    for start, nodes, window, branches in (0, 253, 0, None), (253, 6, 100, tree), (257, 1, 0, None):
        q, (k, v), angles = (
            _normal(1, nodes, 4, dim),
            _normal(2, 1, nodes, 2, dim),
            _normal(1, nodes, dim // 2),
        )
        span = jnp.array([start]), jnp.array([nodes])
        mixed, cache = backend.attend(
            q, k, v, (jnp.cos(angles), jnp.sin(angles)), cache, *span, window, branches
        )
        results.append(mixed)
        if branches:
            (cache,) = backend.commit([cache], span[0], jnp.array([[0, 2, 3, 5, 0, 0]]), jnp.array([4]))
    return results, cache.keys, cache.values


def training_attention(backend: Backend, dtype: np.dtype, dim: int) -> PyTree:
    """Two passes over two texts, and their gradients."""
    ops, positions = backend.training, jnp.concatenate([jnp.arange(70), jnp.arange(30)])[None]

    def attend(q: jax.Array, entries: jax.Array) -> jax.Array:
        texts, span = ops.texts(positions, dtype), (positions[:, 0], positions[:, 0])
        first, texts = ops.attend(q, entries[0], entries[1], None, texts, *span, 0)
        return first + ops.attend(q, entries[2], entries[3], None, texts, *span, 0)[0]

    mixed, backward = jax.vjp(attend, _normal(1, 100, 2, dim), _normal(4, 1, 100, 1, dim))
    return mixed, backward(_normal(*mixed.shape, seed=1) / 8)


def _alone(device: jax.Device) -> Mesh:
    return Mesh(np.array([[device]]), ("data", "model"))


def passes(check: Check, kind: Callable[..., Backend], mesh: Mesh, *case: object) -> bool:
    return _passes(check, kind, mesh.local_devices[0], case)


@functools.cache
def _passes(check: Check, kind: Callable[..., Backend], device: jax.Device, case: tuple) -> bool:
    mesh = _alone(device)

    def results(backend: Backend) -> list[np.ndarray]:
        program = jax.jit(lambda: check(backend, *case), out_shardings=NamedSharding(mesh, PartitionSpec()))
        return [np.asarray(leaf, np.float32) for leaf in jax.tree.leaves(program())]

    def compare() -> None:
        pairs = zip(results(kind(mesh, checks_kernels=False)), results(XlaBackend(mesh)), strict=True)
        error = np.max([np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in pairs])
        if not error <= TOLERANCES[str(case[0]) if case else "float32"]:
            raise ArithmeticError(f"it is off by {error:.1%}")

    name = check.__name__.replace("_", " ")
    log.info("Checking the GPU's %s kernel", name)
    return _succeeds(compare, f"The GPU's {name} kernel does not work here (%s); using XLA, which is slower")


@functools.cache
def runs_loops_as_graphs(kind: Callable[..., Backend], device: jax.Device) -> bool:
    """Tries a loop with a branch and one of the backend's kernels. Under an old driver, XLA says nothing."""
    backend = kind(_alone(device))

    def grow(x: jax.Array) -> jax.Array:
        ones = backend.normalise(x, jnp.ones(x.shape[1]), None, 0.0)
        return jax.lax.cond(x.max() > 3.5, jnp.square, lambda x: x + ones, x)

    def count() -> None:
        start = jax.device_put(np.ones((1, 16), np.float32), NamedSharding(backend.mesh, PartitionSpec()))
        loop = jax.jit(
            lambda x: jax.lax.while_loop(lambda x: x.max() < 9, grow, x), compiler_options=ONE_GRAPH
        )
        program, waits = compile_with_host_waits(loop.lower(start))
        if waits:
            raise RuntimeError("XLA left it outside")
        np.testing.assert_allclose(program(start), 16, rtol=1e-3)

    return _succeeds(count, "The loop cannot be one CUDA graph here (%s), and is slower; it needs CUDA 12.3")


def _succeeds(trial: Callable[[], None], warning: str) -> bool:
    # On a thread of its own, because this one may be in the midst of tracing.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(trial).exception()
    if error:
        log.warning(warning, brief(error))
    return error is None
