"""Tries each kernel on a small input beside the XLA form, once, on the card that will run it."""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from specjax.core import trees
from specjax.core.protocols import Branches, PyTree
from specjax.kernels.cache import KeyValues, Recurrent
from specjax.kernels.protocols import Backend, DeltaWeights, Experts, Matrix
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


def routing(backend: Backend) -> PyTree:
    return [backend.route(_normal(2, 3, 60), 4, renormalise) for renormalise in (False, True)]


def experts(backend: Backend, dtype: np.dtype) -> PyTree:
    """A step that leaves most experts asleep, and a prompt that gives each several tiles of rows."""
    gate, up, down = (Matrix(_normal(6, 512, 512, seed=i).astype(dtype) / 16, 512) for i in range(3))

    def mixed(nodes: int) -> jax.Array:
        choice, live = backend.route(_normal(1, nodes, 6), 2, True), jnp.ones((1, nodes), bool)
        return backend.experts("silu", _normal(1, nodes, 512), Experts(gate, up, down), *choice, live)

    return mixed(1), mixed(400)


def _tree(start: int) -> tuple[Branches, tuple[jax.Array, jax.Array, jax.Array]]:
    """Six nodes, and what commits four of them."""
    base = jnp.array([start])
    return (base, trees.ancestry(jnp.array([[0, 0, 2, 1, 3]]))), (
        base,
        jnp.array([[0, 2, 3, 5, 0, 0]]),
        jnp.array([4]),
    )


def attention(backend: Backend, dtype: np.dtype, dim: int, is_plain: bool = True) -> PyTree:
    """A prompt, a tree that crosses into the second stretch, and a step after its accepted path.

    Or else the tree crosses a ring's end, with sinks and partial RoPE.
    """
    cache, results = (
        backend.init_cache(1, 2, 320 if is_plain else 1024, dim, dtype, 0 if is_plain else 100),
        [],
    )
    root, sinks = (253, None) if is_plain else (cache.ring - 3, _normal(4))
    prompt, (tree, accepted) = 253 if is_plain else 120, _tree(root)
    for start, nodes, branches in (root - prompt, prompt, None), (root, 6, tree), (root + 4, 1, None):
        q, (k, v) = _normal(1, nodes, 4, dim), _normal(2, 1, nodes, 2, dim)
        angles, window = (
            _normal(1, nodes, dim // (2 if is_plain else 4)),
            100 if branches or cache.ring else 0,
        )
        turn, span = (jnp.cos(angles), jnp.sin(angles)), (jnp.array([start]), jnp.array([nodes]))
        mixed, cache = backend.attend(q, k, v, turn, cache, *span, window, branches, sinks=sinks)
        results.append(mixed)
        if branches:
            cache = cast(KeyValues, backend.commit([cache], *accepted)[0])
    return results, cache.keys, cache.values


def delta_rule(backend: Backend, dtype: np.dtype, key_dim: int, dim: int) -> PyTree:
    """One tree after another."""
    shapes, (tree, accepted) = [(2, key_dim), (2, key_dim), (4, dim), (4,), (4,)], _tree(0)
    taps = tuple(_normal(heads * size, 4, seed=i) for i, (heads, size) in enumerate(shapes[:3]))
    weights = DeltaWeights(taps, _normal(4) - 2, _normal(4, seed=1))
    cache, results = backend.init_recurrent(1, 2, 4, key_dim, dim, 4), []
    for turn in range(2):
        q, k, v, a, b = (_normal(1, 6, *shape, seed=5 * turn + i) for i, shape in enumerate(shapes))
        found, cache = backend.delta_rule(q, k, v, a, b, weights, cache, jnp.array([6]), tree)
        cache = cast(Recurrent, backend.commit([cache], *accepted)[0])
        results.append(found)
    return results, cache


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
