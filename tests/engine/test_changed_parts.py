"""What is assigned to a part after `load` counts from the next call on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import SpecjaxError
from tests import tiny


def adding(step, size=8):
    return 9 * np.roll(np.eye(size, dtype="f"), step, 1)


class Adds(specjax.Model):
    vocabulary, context = 8, 128

    def __init__(self, step=1):
        self.params, self.traced = {"table": adding(step)}, 0

    def logits(self, params, tokens):
        self.traced += 1
        return params["table"][tokens]


class ClosesOver(Adds):
    shift = 0

    def logits(self, params, tokens):
        return jnp.asarray(self.params["table"])[(tokens + self.shift) % 8]


def load(target, draft=None, **options):
    return specjax.load(target, draft, mesh={"model": 1}, batch_size=1, **options)


def step_of(decoder):
    (result,) = decoder.generate([[0] * 40], 2)
    step, likeliest = result.tokens[0], np.argmax(decoder.score([[0]], [[x] for x in range(8)]))
    assert result.tokens[1] == 2 * step % 8 and likeliest == step
    return step, result.stats.compile_seconds > 0


def test_new_weights_are_used_however_they_come_and_compile_nothing():
    decoder = load(model := Adds())
    assert step_of(decoder) == (1, True)
    model.params = {"table": jnp.asarray(adding(2))}
    assert step_of(decoder) == (2, False)
    model.params["table"] = adding(3)
    assert step_of(decoder) == (3, False)
    model.params["table"][:] = adding(4)
    assert step_of(decoder) == (4, False)
    model.params = {"table": adding(5).astype(np.float16)}
    assert np.argmax(decoder.score([[0]], [[x] for x in range(8)])) == 5
    model.params = {"table": "weights.npz"}
    for _ in range(2):
        with pytest.raises(SpecjaxError, match="params hold a str"):
            step_of(decoder)


def test_constants_that_changed_are_compiled_again_and_not_lent_to_the_old_ones():
    decoder = load(model := ClosesOver())
    assert step_of(decoder) == (1, True)
    model.params = {"table": adding(2)}
    assert step_of(decoder) == (2, True)
    model.shift = 1
    assert step_of(decoder) == (3, True) and step_of(decoder.using(prefix_cache=0)) == (3, False)


def accepted(decoder):
    return decoder.generate([[0]], 9)[0].stats.accepted


def test_a_draft_follows_the_model_inside_it():
    model = Adds(2)
    wrapper = specjax.WrappedDrafter(specjax.ModelDrafter(model))
    decoder = load(Adds(), wrapper, gamma=2)
    assert accepted(decoder) == 0
    model.params = Adds().params
    assert accepted(decoder) == 6


def test_a_part_that_keeps_its_members_old_weights_is_refused():
    drafter = specjax.WrappedDrafter(specjax.ModelDrafter(Adds(2)))
    drafter.params = drafter.inner.params
    decoder = load(Adds(), drafter, gamma=2)
    drafter.inner.params = Adds().params
    with pytest.raises(SpecjaxError, match="params of WrappedDrafter's inner have changed"):
        accepted(decoder)


def test_a_setting_counts_even_if_the_smallest_batch_does_not_read_it():
    class ByRows(Adds):
        shift = np.int32(0)

        def logits(self, params, tokens):
            return params["table"][(tokens + (self.shift if len(tokens) > 1 else 0)) % 8]

    decoder = specjax.load(model := ByRows(), mesh={"model": 1}, batch_size=2)
    assert tiny.tokens(decoder, [[0], [0]], 1) == [[1]] * 2
    model.shift = np.int32(2)
    assert tiny.tokens(decoder, [[0], [0]], 1) == [[3]] * 2


@pytest.mark.exhaustive
def test_a_loaded_drafts_new_weights_last_through_using():
    decoder = load(tiny.LLAMA, tiny.LLAMA, gamma=2, dtype="float32")
    assert accepted(decoder) == 6
    decoder.drafter.params = jax.tree.map(jnp.zeros_like, decoder.drafter.params)
    assert accepted(decoder) == accepted(decoder.using(prefix_cache=0)) < 3
