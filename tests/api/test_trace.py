"""`trace=True`: a row for each drafted node, and how a notebook shows them."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import special

import specjax
from specjax.cli.main import main
from tests import tiny
from tests.api.test_errors import refused


class Table(specjax.Model):
    """Its logits follow from the last token, so that trees need no mask."""

    vocabulary, context, takes_trees = 6, 64, True

    def __init__(self, noise):
        random = np.random.default_rng(0)
        self.params = (random.normal(size=(6, 6)) + noise * random.normal(size=(6, 6))).astype("f")

    def forward(self, params, cache, span, taps=()):
        return params[span.tokens], None, cache


@pytest.mark.parametrize(
    "gamma", [3, pytest.param(specjax.Controller(12, True, may_rest=False), marks=pytest.mark.exhaustive)]
)
def test_every_node_has_the_raw_p_and_q_after_its_parent(gamma):
    target, draft = Table(0), Table(0.7)
    decoder = specjax.load(target, specjax.ModelDrafter(draft), gamma, mesh={}, batch_size=1)
    (result,) = decoder.generate([[0]], 30, 0.6, top_k=4, seed=1, trace=True)
    (p, q), text = (special.softmax(x.params, 1) for x in (target, draft)), [0, *result.tokens]
    assert list(result.trace)[:9] == [
        "round",
        "node",
        "parent",
        "depth",
        "token",
        "p",
        "q",
        "rank",
        "accepted",
    ]
    assert 0 < result.trace.accepted.sum() == result.stats.accepted < len(result.trace)
    done = 0
    for number in range(1, result.stats.rounds + 1):
        nodes = result.trace[result.trace["round"] == number]
        before = np.append(text[done], nodes.token)[nodes.parent]
        np.testing.assert_allclose(nodes.p, p[before, nodes.token], rtol=1e-4)
        np.testing.assert_allclose(nodes.q, q[before, nodes.token], rtol=1e-4)
        assert nodes["rank"].tolist() == (1 + (p[before] > p[before, nodes.token, None]).sum(1)).tolist()
        kept = nodes[nodes.accepted]
        assert kept.depth.tolist() == list(range(1, len(kept) + 1))
        assert kept.token.tolist() == text[done + 1 :][: len(kept)]
        done += len(kept) + 1
    assert (gamma == 3) != result.trace.duplicated(["round", "parent"]).any()


@pytest.fixture(scope="module")
def traced(talker):
    decoder = tiny.decoder(talker, "lookup", batch_size=1)
    return decoder.generate("<b>&<b>&<b>", 12, raw=True, regex="(<b>&)+", trace=True)[0]


def test_a_notebook_shows_the_text_and_a_round_as_text(traced, talker):
    shown = ElementTree.fromstring(f"<div>{traced._repr_html_()}</div>")[0]
    assert "".join(shown.itertext()) == traced.text and "<b>" in traced.text
    assert sum(span.get("title") == "accepted" for span in shown) == traced.stats.accepted > 0
    drawn = ElementTree.fromstring(traced.draw_round(1)._repr_svg_())
    titles = [each.text for each in drawn.findall(".//{*}title")]
    drafts = traced.trace.query("round == 1")
    assert titles[1:-1] == list(map(repr, drafts.text)) != []
    tokenizer = tiny.decoder(talker, "lookup", batch_size=1).tokenizer
    assert titles[-1] == repr(tokenizer.decode([traced.tokens[drafts.accepted.sum()]]))  # the target's own
    refused("no traced round 99", traced.draw_round, 99)
    refused("give trace=True", replace(traced, trace=None).draw_round, 1)


def test_a_loop_that_is_not_traced_records_no_node(talker):
    runner = tiny.decoder(talker, "lookup", batch_size=1)._runner
    assert runner.run(runner.empty(1, 1024), 0)[1].nodes is None


@pytest.mark.exhaustive
def test_the_command_line_gives_it_as_json(talker, capsys):
    arguments = ["generate", "abab", "--target", str(talker), "--draft", "lookup", "--gamma", "2", "--trace"]
    assert main(arguments) == 2 and main([*arguments, "--json", "--mesh", "model=1"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert sum(node["accepted"] for node in result["trace"]) == result["stats"]["accepted"]
    assert result["trace"][0]["q"] is None and not any(name.startswith("_") for name in result)
