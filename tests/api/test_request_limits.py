"""A size that cannot be served is refused before any work on it, and no option is passed over in silence."""

from unittest import mock

import numpy as np
import pytest

from specjax import SpecjaxError
from specjax.api.requests import agreed_requests, requests_for
from specjax.api.scoring import continuation_ids
from specjax.models.checkpoints.checkpoint import Checkpoint
from tests import tiny


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["a"] * 1000, {"n": 65536}, "1,000 prompts with n=65,536 are over the 1,048,576 results"),
        (range(10**12), {}, "ask in several calls"),
        ([range(10**12)], {}, "1,000,000,000,000 tokens leave no room"),
        (np.broadcast_to(1, (1, 10**12)), {}, "1,000,000,000,000 tokens leave no room"),
        ("a", {"stop": "b" * 10**6}, "stop has 1,000,000 characters"),
    ],
    ids=["samples", "prompts", "ids", "array", "stop"],
)
def test_it_is_refused_unread(parrot, prompts, options, message):
    with pytest.raises(SpecjaxError, match=message):
        requests_for(Checkpoint(parrot), prompts, **options)


def test_only_the_start_of_a_huge_text_is_tokenized(parrot):
    model, huge = Checkpoint(parrot), "a" * 10**6
    with mock.patch.object(model.tokenizer, "encode", wraps=model.tokenizer.encode) as encode:
        for ask in lambda: requests_for(model, huge), lambda: continuation_ids([1], huge, model):
            with pytest.raises(SpecjaxError, match="beyond the context"):
                ask()
    assert max(len(call.args[0]) for call in encode.call_args_list) < 10**4


def test_sampling_options_with_no_temperature_are_warned_of(parrot, caplog):
    agreed_requests(Checkpoint(parrot), ["a", "b"], top_p=0.9, temperature=[0, 1])
    agreed_requests(Checkpoint(parrot), "a", top_p=[1], seed=1)
    assert not caplog.text
    agreed_requests(Checkpoint(parrot), "a", top_p=0.9)
    assert "whatever top_p is" in caplog.text


def test_a_stream_does_not_skip_its_prompt_in_silence(parrot):
    with pytest.raises(SpecjaxError, match="empty"):
        tiny.decoder(parrot, parrot, gamma=4).stream("", on_error="skip")
