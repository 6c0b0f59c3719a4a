"""The model for lm-evaluation-harness. It needs the extra `harness`."""

from types import SimpleNamespace

import pytest

from tests.tiny import END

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
