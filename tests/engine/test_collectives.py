"""What the loop sends between devices, for models that are only shapes. Their logits dwarf all else."""

import json

import jax
import pytest

from specjax.api.loading import Setup
from specjax.core.loop import NO_FEATURES, LoopFeatures
from specjax.engine import inspection
from specjax.models.checkpoints.shapes import BUILT_IN, Shape
from tests import tiny

pytestmark = [tiny.on_cpu_only, pytest.mark.exhaustive]

VOCABULARY, ROWS = 200_003, 2  # which no mesh divides
SMALL = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 8, "num_attention_heads": 8}
ALL_FEATURES = LoopFeatures(logprobs=20, penalties=True, grammar_size=2**20)


def collectives(folder, features=NO_FEATURES, draft="model", **arguments):
    config = BUILT_IN["Llama-3.1-8B"] | SMALL | {"num_hidden_layers": 1, "vocab_size": VOCABULARY}
    (folder / "config.json").write_text(json.dumps(config))
    draft = folder if draft == "model" else draft
    setup = Setup(target=folder, draft=draft, devices=jax.devices(), open_model=Shape, **arguments)
    runner = setup.runner(setup.abstract_models()).using(features=features)
    return inspection.collectives(runner.lower_decode(ROWS, 1024).compile())


@pytest.mark.parametrize(
    ("mesh", "arguments"),
    [
        ({"data": 2, "model": 4}, {"draft": None, "features": ALL_FEATURES}),
        ({"model": 4}, {"shard_draft": True}),
        ({"data": 2, "model": 4}, {"shard_draft": True, "features": ALL_FEATURES}),
        ({"model": 8}, {"gamma": 2, "verifier": "token", "features": ALL_FEATURES}),
        ({"model": 4}, {"gamma": 2, "verifier": "block", "shard_draft": True}),
        ({"model": 4}, {"gamma": 2, "draft_vocabulary": 100_000}),
    ],
)
def test_no_round_sends_even_one_devices_part_of_a_row_of_logits(tmp_path, mesh, arguments):
    largest = max(each.size for each in collectives(tmp_path, mesh=mesh, **arguments))
    assert largest < 4 * VOCABULARY / mesh["model"]


def test_a_draft_that_every_device_holds_adds_no_collective(tmp_path):
    options = {"mesh": {"model": 4}, "gamma": 2, "verifier": "block"}
    assert len(collectives(tmp_path, **options)) == len(collectives(tmp_path, draft="lookup", **options))
