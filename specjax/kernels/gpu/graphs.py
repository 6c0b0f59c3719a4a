"""Finds out whether a loop works as one CUDA graph here. Under an old driver, XLA says nothing."""

import functools
import logging
from collections.abc import Callable

import jax
import jax.numpy as jnp

from specjax.core.protocols import PyTree
from specjax.kernels.devices import untraced
from specjax.kernels.operands import Matrix
from specjax.kernels.pallas import checks
from specjax.kernels.topologies import compile_with_host_waits
from specjax.kernels.xla.backend import ONE_GRAPH, Backend
from specjax.utils.errors import brief

log = logging.getLogger(__name__)

HEADS, DIM, SLOTS = 2, 64, 96


def _decode(backend: Backend, x: jax.Array, weight: jax.Array, cache: PyTree, end: jax.Array) -> PyTree:
    """Has what the real loop has: a choice of rounds, loops in them, and a cache that is written in place."""
    one, matrix = jnp.ones(1, jnp.int32), Matrix(weight, len(weight))

    def step(_: jax.Array, state: PyTree) -> PyTree:
        x, cache, length = state
        normed = backend.normalise(x, jnp.ones(HEADS * DIM), None, 1e-5) / (HEADS * DIM) ** 0.5
        heads = backend.linear(normed, [matrix], one[None] > 0)[0].reshape(1, 1, HEADS, DIM)
        mixed, cache = backend.attend(heads, heads, heads, None, cache, length * one, one, 0)
        return x + mixed.reshape(x.shape) @ weight / len(weight), cache, length + 1  # XLA's own matmul too

    def round_of(state: PyTree) -> PyTree:
        steps = functools.partial(jax.lax.fori_loop, 0, state[2] % 4 + 1, step)
        return jax.lax.switch(state[2] % 3, [functools.partial(step, end), steps], state)

    return jax.lax.while_loop(lambda state: state[2] < end, round_of, (x, cache, jnp.int32(0)))


def _compare(backend: Backend) -> None:
    """A second call, on other buffers, makes XLA update the graph."""
    cache, width = jax.eval_shape(lambda: backend.init_cache(1, HEADS, SLOTS, DIM, "float32")), HEADS * DIM
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((1, 1, width), (width, width))]
    calls = checks.random_like([(*shapes, cache)] * 2, backend.mesh)
    decode = functools.partial(_decode, backend)
    graph, waits = compile_with_host_waits(jax.jit(decode, compiler_options=ONE_GRAPH).lower(*calls[0], 0))
    if waits:
        raise RuntimeError("XLA left part of it outside, as it does before CUDA 12.3")
    for inputs, end in zip(calls, (40, 9), strict=True):
        checks.require_close(graph(*inputs, end), jax.jit(decode)(*inputs, end), 1e-3)


@functools.cache
def runs_loops_as_graphs(kind: Callable[..., Backend], device: jax.Device) -> bool:
    try:
        untraced(lambda: _compare(kind(checks.alone(device))))
    except Exception as error:  # compilers and drivers raise errors of every kind
        log.warning("The loop cannot be one CUDA graph here (%s), and is slower", brief(error))
        return False
    return True
