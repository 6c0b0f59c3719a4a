"""A tree's nodes get the logits of their own chains, and its accepted path is left in the cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import specjax
from specjax import Span
from specjax.core import trees
from specjax.core.protocols import TreeSpan
from tests import tiny

WIDTH = 9
PARENTS = st.tuples(*(st.integers(max(0, draft - 3), draft) for draft in range(WIDTH)))


def way_to(node, parents):
    return [0] if node == 0 else [*way_to(parents[node - 1], parents), node]


@given(PARENTS, st.integers(0, WIDTH))
def test_a_path_follows_the_parents(parents, last):
    path, way = trees.path_to(jnp.array([last]), trees.ancestry(jnp.array([parents]))), way_to(last, parents)
    assert path[0].tolist() == way + [0] * (WIDTH + 1 - len(way))


@functools.cache
def passes(family, kernels, dtype):
    model = tiny.language_model(tiny.REFERENCE / family, kernels, dtype)

    def read(cache, span):
        hidden, _, cache = model.forward(model.params, cache, span)
        return model.unembed(model.params, hidden, span.live)[0], cache

    return model.init_cache(1, 128), jax.jit(read), jax.jit(model.commit)


def chain(tokens, start):
    return Span(np.array([tokens + [0] * (64 - len(tokens))]), np.array([start]), np.array([len(tokens)]))


@tiny.on_cpu_only
@pytest.mark.parametrize(
    "form",
    [("qwen2", "cpu", "bfloat16"), ("gpt2", "cpu", "float32"), ("qwen2", "tpu-xla", "float32")],
    ids=["windows", "gpt2", "xla"],
)
@settings(max_examples=15)
@given(PARENTS, st.integers(0, WIDTH), st.integers(0, 63))
def test_nodes_have_the_logits_of_chains_and_the_kept_path_goes_on_as_one(form, parents, last, length):
    (empty, read, keep), (prompt, tokens) = passes(*form), tiny.random_prompts(length, WIDTH + 1)
    check = functools.partial(np.testing.assert_allclose, rtol=0, atol=0 if form[1] == "cpu" else 1e-4)
    _, cache = read(empty, chain(prompt, 0))
    start, ancestor_mask = np.array([length]), trees.ancestry(jnp.array([parents]))
    tree = TreeSpan(
        np.array([tokens]), start, np.array([WIDTH + 1]), start, ancestor_mask, ancestor_mask.sum(-1) - 1
    )
    logits, branched = read(cache, tree)
    for node in [*range(WIDTH + 1), last]:
        way = [tokens[each] for each in way_to(node, parents)]
        expected, straight = read(cache, chain(way, length))
        check(logits[node], expected[len(way) - 1])
    kept = keep(branched, tree, trees.path_to(jnp.array([last]), ancestor_mask), np.array([len(way)]))
    check(*(read(each, chain([7], length + len(way)))[0][0] for each in (kept, straight)))


class EveryToken(specjax.Drafter):
    """A tree from outside the package. The last draft's parent is not a node."""

    def propose(self, params, state, context, width):
        tokens = jnp.broadcast_to(jnp.arange(width), (len(context.length), width))
        return specjax.Draft(tokens, parents=jnp.where(tokens == width - 1, 999, 0)), state


def test_a_users_tree_is_verified_by_coupled_and_refused_by_the_others():
    prompts = tiny.random_prompts(9)
    (answer,) = tiny.tokens(tiny.decoder(batch_size=1), prompts, 20)
    (result,) = tiny.decoder(draft=EveryToken(), gamma=60, verifier="coupled").generate(prompts, 20)
    assert result.tokens == answer and result.stats.rounds <= 12
    with pytest.raises(specjax.SpecjaxError, match="use the verifier 'coupled'"):
        tiny.decoder(draft=EveryToken()).generate(prompts)
