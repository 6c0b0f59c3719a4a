"""The model for lm-evaluation-harness. It needs the extra `harness`."""

import json
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from specjax import SpecjaxError
from specjax.models.checkpoints.checkpoint import Checkpoint
from tests.tiny import END, REAL

pytest.importorskip("lm_eval")
pytestmark = pytest.mark.exhaustive


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


def test_each_kind_of_request(parrot):
    from lm_eval.api.registry import get_model

    import specjax.harness  # noqa: F401

    model = get_model("specjax")(str(parrot), max_length=12, mesh={}, batch_size="1")
    (right, is_greedy), (wrong, is_also) = model.loglikelihood(requests((">", "Hi"), (">", "Ho")))
    assert is_greedy and not is_also and wrong < right == sum(model.decoder.score(">", "Hi", raw=True)[0])
    text = [*b"twenty bytes of text"]
    windows = model.decoder.score([[END], text[7:12]], [text[:12], text[12:]])
    assert model.loglikelihood_rolling(requests((bytes(text).decode(),))) == pytest.approx(
        [sum(map(sum, windows))]
    )
    asked = requests(
        (">", {"until": [" "], "max_gen_toks": 8}), ("a long prompt that is cut>", {"max_gen_toks": 1})
    )
    assert model.generate_until(asked) == ["Hi", "H"]


def test_the_usual_arguments_are_taken_and_a_thought_is_cut_off(parrot):
    from specjax.harness import SpecjaxLM

    asked = requests((">", {"until": [" ", "["], "max_gen_toks": 20, "num_beams": 1, "do_sample": False}))
    for end in " ", "32":
        model = SpecjaxLM(str(parrot), mesh={}, think_end_token=end, trust_remote_code=True, dtype="auto")
        assert model.generate_until(asked) == ["🙂\x1b"]
    with pytest.raises(SpecjaxError, match="num_beams is 4"):
        model.generate_until(requests((">", {"num_beams": 4, "max_gen_toks": 4})))


def test_samples_follow_the_harness_seed(talker):
    from specjax.harness import SpecjaxLM

    model, asked = SpecjaxLM(str(talker), mesh={}), requests(("a", {"temperature": 2.0, "max_gen_toks": 20}))

    def after(seed):
        random.seed(seed)
        np.random.seed(seed)
        return model.generate_until(asked)

    assert after(1) == after(1) != after(2) != model.generate_until(asked)


def test_a_generation_config_gives_the_texts_of_the_hf_model(tmp_path):
    pytest.importorskip("torch")
    from lm_eval.models.huggingface import HFLM

    from specjax.harness import SpecjaxLM

    folder = shutil.copytree(Checkpoint(REAL)._files.folder, tmp_path / "model")
    asked = requests(("one one one one two one one", {"until": ["\n\n"], "max_gen_toks": 12}))
    options, found = {"dtype": "float32", "device": "cpu"}, []
    for config in {}, {"repetition_penalty": 1.5, "suppress_tokens": [28], "do_sample": True, "top_k": 5}:
        (folder / "generation_config.json").write_text(json.dumps(config | {"eos_token_id": 2}))
        found.append(SpecjaxLM(str(folder), mesh={}, **options).generate_until(asked))
        assert found[-1] == HFLM(str(folder), **options).generate_until(asked)
    assert found[0] != found[1]


def test_log_likelihoods_are_those_of_the_hf_model():
    pytest.importorskip("torch")
    from lm_eval.models.huggingface import HFLM

    from specjax.harness import SpecjaxLM

    folder, options = str(Checkpoint(REAL)._files.folder), {"dtype": "float32", "device": "cpu"}
    ours, theirs = SpecjaxLM(folder, 12, mesh={}, **options), HFLM(folder, max_length=12, **options)
    text = "A context that is longer than the twelve tokens allowed is cut from the left: one, two, three,"
    pairs = requests(("The capital of France is", " Paris"), ("Two and two make ", "a fish"), ("", "Hi"))
    pairs += requests((text, " four"))
    found, expected = (np.array(model.loglikelihood(pairs)) for model in (ours, theirs))
    assert set(expected[:, 1]) == {0, 1}  # whether each continuation is the greedy one
    np.testing.assert_allclose(found, expected, atol=1e-3)
    rolled, expected = (model.loglikelihood_rolling(requests((text,))) for model in (ours, theirs))
    np.testing.assert_allclose(rolled, expected, atol=1e-3)
