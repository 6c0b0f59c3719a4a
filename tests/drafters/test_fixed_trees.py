"""`gamma=Tree(...)`, and whose guess joins a tree. See tests/record_eagle_trees.py."""

import json

import jax
import numpy as np
import pytest
from scipy import special

import specjax
from specjax import SpecjaxError, Tree
from specjax.study.simulation import TableModel
from tests import tiny
from tests.tiny import LLAMA, QWEN, REFERENCE

slow = pytest.mark.exhaustive
HEAD = REFERENCE / "head-eagle"


def paths_of(tokens, parents):
    paths = [()]
    for token, parent in zip(tokens, parents, strict=True):
        paths.append((*paths[parent], int(token)))
    return sorted(paths[1:])


class Watched(specjax.WrappedDrafter):
    """Keeps the first row's trees."""

    trees = []  # noqa: RUF012

    def propose(self, params, state, context, width):
        draft, state = super().propose(params, state, context, width)
        jax.debug.callback(
            lambda *x: Watched.trees.append(paths_of(*x)), draft.tokens[0], draft.parents[0], ordered=True
        )
        return draft, state


def watched(target, draft, tree, prompt, count, **options):
    Watched.trees.clear()
    decoder = specjax.load(target, Watched(draft), tree, dtype="float32", mesh={"model": 1}, lookup=False)
    return decoder.generate([prompt], count, **options)[0], Watched.trees


@pytest.mark.parametrize("case", [0, pytest.param(1, marks=slow)])
def test_every_round_has_the_tree_and_the_acceptance_of_eagle(case):
    theirs = json.loads((HEAD / "trees.json").read_text())[case]
    tree = Tree(theirs["depth"] + 1, theirs["top_k"], theirs["total_token"] - 1)
    result, trees = watched(LLAMA, HEAD, tree, theirs["prompt"], len(theirs["answer"]))
    assert trees == [paths_of(each["tokens"], each["parents"]) for each in theirs["rounds"]]
    assert result.tokens == theirs["answer"] and result.stats.rounds == len(trees)
    assert result.stats.accepted == sum(each["accepted"] for each in theirs["rounds"]) > 0


@slow
@pytest.mark.parametrize("scale", [2, 300])  # the second leaves most nodes no probability in float32
def test_a_tree_is_whole_and_follows_the_raw_logits_at_any_temperature(scale):
    """Its best tokens are 512 apart, of which the trees of `auto` would take only one."""
    logits = np.random.default_rng(0).normal(size=1100).astype("f")
    logits[[3, 515, 1027]] = 5, 5.5, 4.2
    model, logp = TableModel(scale * logits[None, None]), special.log_softmax(scale * logits)
    result, trees = watched(model, specjax.ModelDrafter(model), Tree(2, 3, 7), [0, 1], 6, temperature=2.0)
    every = [(x,) for x in (3, 515, 1027)] + [(x, y) for x in (3, 515, 1027) for y in (3, 515, 1027)]
    assert all(len(set(tree)) == 7 for tree in trees) and result.stats.proposed > 7 * (len(trees) - 1)
    if scale == 2:
        assert trees[0] == sorted(sorted(every, key=lambda path: -logp[list(path)].sum())[:7])


@slow
@pytest.mark.parametrize(
    ("target", "draft", "options"),
    [
        (LLAMA, LLAMA, {}),
        (LLAMA, LLAMA, {"data": 2, "model": 2}),
        (REFERENCE / "qwen3_5", REFERENCE / "mtp-dense", {}),
        (LLAMA, REFERENCE / "block-dflash", {}),
        (LLAMA, REFERENCE / "block-dspark", {}),
        (REFERENCE / "gemma4_text", REFERENCE / "assistant-plain", {}),
    ],
    ids=["model", "mesh", "mtp", "block", "sequential block", "assistant"],
)
def test_every_round_verifies_all_the_nodes(target, draft, options):
    prompts, settings = tiny.random_prompts(9, 4), {"temperature": 0.5, "seed": 1, "eos_token_ids": []}
    results = tiny.decoder(target, draft, gamma="tree:3:4:13", **options).generate(prompts, 30, **settings)
    assert [x.tokens for x in results] == tiny.tokens(tiny.decoder(target), prompts, 30, **settings)
    for stats in (x.stats for x in results):  # the last round counts only as far as the end
        assert not stats.plain_rounds and 0 < stats.proposed - 13 * (stats.rounds - 1) <= 4
        assert draft != target or stats.rounds < 20


@slow
def test_lookup_is_in_the_tree_unless_it_is_turned_off():
    cycle = TableModel(9 * np.roll(np.eye(40, dtype="f"), 1, 1)[None])
    flat = specjax.ModelDrafter(TableModel(np.zeros((1, 1, 40), "f")))
    decoder, prompt = specjax.load(cycle, flat, Tree(2, 2, 4), mesh={"model": 1}), [*range(40), *range(6)]
    with_it, without = (x.generate([prompt], 24)[0].stats for x in (decoder, decoder.using(lookup=False)))
    assert with_it.rounds <= 12 and without.rounds == 24


@slow
@pytest.mark.parametrize("gamma", [3, Tree(2, 3, 7)], ids=str)
def test_a_trace_has_the_raw_probability_of_each_node(gamma):
    """The target drafts for itself, so q is p, also at lookup's guess."""
    (result,) = tiny.decoder(LLAMA, LLAMA, gamma=gamma).generate(
        [[1, 2, 3, 1, 2]], 9, 0.5, seed=0, trace=True
    )
    np.testing.assert_allclose(result.trace.q, result.trace.p, rtol=1e-3)
    assert result.trace.q.between(0, 1, "neither").all()


def test_a_tree_is_a_value():
    assert len({Tree(6, 10, 60), Tree(np.int64(6), top_k=10, nodes=60), Tree.parse("tree:6:10:60")}) == 1
    assert (repr(Tree(2, 3, 4)), str(Tree(2, 3, 4))) == ("Tree(depth=2, top_k=3, nodes=4)", "tree:2:3:4")


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Tree(0, 2, 2), "depth is 0"),
        (lambda: Tree(6, 10, 65), "nodes is 65.*to 64"),
        (lambda: Tree(2, 2.0, 2), "top_k is 2.0"),
        (lambda: Tree(2, 2, 7), "only 6 nodes"),
        (lambda: Tree(30, 30, 7), "expands over 256"),
        (lambda: specjax.load(QWEN, QWEN, "tree:6:10"), "give tree:DEPTH:TOP_K:NODES"),
        (lambda: specjax.load(QWEN, QWEN, Tree(2, 2, 2), "block"), "use the verifier 'coupled'"),
        (lambda: specjax.load(QWEN, QWEN, lookup="histroy"), "give True, False or 'history'"),
        (lambda: specjax.load(QWEN, None, Tree(2, 2, 2)), "nothing drafts"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(SpecjaxError, match=message):
        attempt()


@slow
def test_a_draft_that_cannot_branch_is_refused():
    with pytest.raises(SpecjaxError, match="takes only chains"):
        tiny.decoder(REFERENCE / "qwen3_5", "self", gamma=Tree(2, 2, 2)).generate([[1, 2]], 2)
