"""For each kernel, a use of it that any backend can run. The sizes are a model's own, on one device."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct as Shape

from specjax.core import trees
from specjax.core.protocols import PyTree
from specjax.kernels.cache import WIDEST_ROUND, KeyValues, Recurrent
from specjax.kernels.operands import Activation, DeltaInputs, DeltaWeights, Experts, Matrix
from specjax.kernels.xla.backend import Backend
from specjax.kernels.xla.matrices import Weight, codes_of, widened

SEAM = 256  # every kernel that reads a cache begins a new block at each multiple of this


class Trial(NamedTuple):
    run: Callable[..., PyTree]  # of a backend and the inputs
    inputs: tuple[PyTree, ...]  # shapes, to fill with random numbers
    is_hot: bool = False  # it runs in each round, and so is worth tuning


def _floats(*shape: int) -> Shape:
    return Shape(shape, jnp.float32)


def normalisation(width: int, has_bias: bool) -> Trial:
    inputs = _floats(2, 3, width), _floats(width), _floats(width) if has_bias else None
    return Trial(lambda backend, *inputs: backend.normalise(*inputs, 1e-5), inputs)


def matmul(
    rows: int, width: int, weights: tuple[Weight, ...], activation: Activation | None, adds: bool
) -> Trial:
    outputs, live = [codes_of(each).shape[0] for each in weights], jnp.ones((1, rows), bool)

    def run(backend: Backend, x: jax.Array, weights: tuple, residual: jax.Array | None) -> PyTree:
        x /= width**0.5 * abs(widened(weights[0][:16], width)).max()  # or products would drown the residual
        matrices = list(map(Matrix, weights, outputs))
        if activation:
            return backend.gated_linear(activation, x, matrices[0], matrices[1], live)
        if residual is not None:
            return backend.add_linear(residual, x, matrices[0], live)
        return backend.linear(x, matrices, live)

    inputs = _floats(1, rows, width), weights, _floats(1, rows, outputs[0]) if adds else None
    return Trial(run, inputs, rows <= 2 * WIDEST_ROUND)


def routing(experts: int, top: int, renormalise: bool) -> Trial:
    return Trial(lambda backend, logits: backend.route(logits, top, renormalise), (_floats(2, 3, experts),))


def experts(nodes: int, top: int, gate: Weight, up: Weight, down: Weight) -> Trial:
    """Some experts get no token, and the first ones get more than their share. Then none gets any."""
    random, (count, width, _) = np.random.default_rng(0), codes_of(down).shape
    chosen = jnp.array(count * random.random((1, nodes, top)) ** 2, jnp.int32)

    def run(backend: Backend, x: jax.Array, shares: jax.Array, *stacks: Weight) -> PyTree:
        layers = Experts(*(Matrix(each, codes_of(each).shape[1]) for each in stacks))  # type: ignore[arg-type]
        x, masks = x / width**0.5, (jnp.full((1, nodes), is_live) for is_live in (True, False))
        return [backend.experts("silu", x, layers, chosen, shares, live) for live in masks]

    inputs = _floats(1, nodes, width), _floats(1, nodes, top), gate, up, down
    return Trial(run, inputs, nodes <= 2 * WIDEST_ROUND)


def attention(
    q: Shape,
    new: tuple[Shape, ...],
    rotation: tuple[Shape, ...],
    sinks: Shape | None,
    cache: KeyValues,
    window: int,
    tree_slots: int,
    from_base: bool,
) -> Trial:
    """Ragged rows near the cache's start, where a wrong slot shows, then across a seam or a ring's end."""
    (rows, nodes, _, dim), capacity = q.shape, cache.keys.shape[-2]
    earlier = max(tree_slots - nodes, 0)  # nodes of the tree that another pass has read
    last_start = 2 * capacity if cache.wraps else capacity - nodes
    seam = capacity if cache.wraps else last_start // SEAM * SEAM
    count = jnp.array([nodes, max(nodes // 2, 1), 0, 1][:rows])
    live = (np.arange(nodes) < count[:, None])[..., None, None]
    mask = np.random.default_rng(0).random((rows, nodes, tree_slots)) < 0.5
    mask = np.tril(mask, earlier) | np.eye(nodes, tree_slots, earlier, bool)

    def run(
        backend: Backend, q: jax.Array, new: tuple, turn: tuple, sinks: jax.Array, cache: PyTree
    ) -> PyTree:
        results, (k, v) = [], new or (None, None)
        for first in (earlier + 2, max(seam - nodes // 2, earlier)):
            start = jnp.minimum(first + 3 * jnp.arange(rows), last_start)
            branches = (start - earlier, jnp.asarray(mask)) if tree_slots else None
            # A sharp softmax, so that a long text does not average a mistake away.
            how = window, branches, 2 * dim**-0.5, sinks, from_base
            mixed, cache = backend.attend(q, k, v, turn or None, cache, start, count, *how)
            results.append(jnp.where(live, mixed, 0))
        return results, cache

    return Trial(run, (q, new, rotation, sinks, cache), nodes <= WIDEST_ROUND)


def commit(cache: KeyValues, layers: int, nodes: int) -> Trial:
    """A path that skips every other node, across a ring's end or up to the end of the cache."""
    row = jnp.arange(cache.keys.shape[0])
    start = cache.keys.shape[-2] - (nodes // 2 if cache.wraps else nodes) - row
    path = jnp.minimum(2 * jnp.arange(nodes), nodes - 1)[None].repeat(len(row), 0)
    start, count = start.clip(0), nodes // 2 - row
    return Trial(lambda backend, caches: backend.commit(caches, start, path, count), ([cache] * layers,))


def delta_rule(key_heads: int, heads: int, key_dim: int, dim: int, taps: int, nodes: int) -> Trial:
    """One tree after another, each with its last node's path committed."""
    shapes = [(key_heads, key_dim), (key_heads, key_dim), (heads, dim), (heads,), (heads,)]
    start = jnp.array([0])

    def run(backend: Backend, weights: DeltaWeights, *passes: tuple) -> PyTree:
        cache, results = backend.init_recurrent(1, key_heads, heads, key_dim, dim, taps), []
        ancestors = trees.ancestry(jnp.arange(nodes - 1)[None] // 2)
        path = trees.path_to(start + nodes - 1, ancestors), ancestors[:, -1].sum(-1)
        for new in map(DeltaInputs._make, passes):
            found, cache = backend.delta_rule(new, weights, cache, start + nodes, (start, ancestors))
            cache = cast(Recurrent, backend.commit([cache], start, *path)[0])
            results.append(found)
        return results, cache

    filters = tuple(_floats(count * size, taps) for count, size in shapes[:3])
    weights = DeltaWeights(filters, _floats(heads), _floats(heads))  # type: ignore[arg-type]
    return Trial(run, (weights, *[tuple(_floats(1, nodes, *shape) for shape in shapes)] * 2))


def training_attention(q: Shape, keys: Shape, passes: int, window: int, sinks: Shape | None) -> Trial:
    """Passes over two packed sequences, and their gradients."""
    length = q.shape[1]
    positions = jnp.array([[*range(length - length // 3), *range(length // 3)]])

    def run(backend: Backend, gradient: jax.Array, *inputs: PyTree) -> PyTree:
        def attend(q: jax.Array, entries: list, sinks: jax.Array | None) -> jax.Array:
            ops, span = backend.training, positions[:, 0]
            texts = ops.sequences(positions, keys.dtype)
            for k, v in entries:
                mixed, texts = ops.attend(q, k, v, None, texts, span, span, window, sinks=sinks)
            return mixed

        mixed, backward = jax.vjp(attend, *inputs)
        return mixed, backward(gradient)

    return Trial(run, (q, q, [(_floats(*keys.shape),) * 2] * passes, sinks))
