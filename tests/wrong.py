"""Faults that speculative decoders have shipped, to show that the statistical tests can see them."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from specjax import Context, Draft, Drafter, Verdict
from specjax.core import sampling
from specjax.core.verifiers import BlockVerifier, CoupledVerifier, TokenVerifier
from specjax.drafters.model import ModelDrafter


def _at(values, accepted):
    return jnp.take_along_axis(values, accepted[:, None, None], 1)[:, 0]


class NoResidual(TokenVerifier):
    """Resamples from p itself."""

    def verify(self, draft, logp, keys):
        accepted = super().verify(draft, logp, keys).accepted
        return Verdict(accepted, sampling.draw(_at(logp, accepted), keys[:, -1]))


class SoftmaxResidual(TokenVerifier):
    """Takes the residual's probabilities for logits."""

    def verify(self, draft, logp, keys):
        accepted, token, *_ = vars(super().verify(draft, logp, keys)).values()
        residual = jnp.maximum(jax.nn.softmax(logp[:, :-1]) - jax.nn.softmax(draft.logq), 0)
        resampled = sampling.draw(_at(residual, jnp.minimum(accepted, residual.shape[1] - 1)), keys[:, -1])
        return Verdict(accepted, jnp.where(accepted < residual.shape[1], resampled, token))


class Lenient(TokenVerifier):
    """Gives every draft a quarter more of p than it has."""

    def verify(self, draft, logp, keys):
        drafted = sampling.one_hot(
            jnp.pad(draft.tokens, ((0, 0), (0, 1)), constant_values=-1), logp.shape[-1]
        )
        return super().verify(draft, logp + drafted * jnp.log(1.25), keys)


class ReusesDraftNoise(TokenVerifier):
    """Resamples with the key that drew the first draft."""

    shares_noise = True

    def verify(self, draft, logp, keys):
        return super().verify(draft, logp, keys[:, ::-1])


class BlockKeyedByPosition(BlockVerifier):
    """Independent of the draft's noise within a round, but meets the same noise again in the next."""

    shares_noise = True

    def verify(self, draft, logp, keys):
        return super().verify(draft, logp, jax.vmap(jax.vmap(lambda key: jax.random.fold_in(key, 1)))(keys))


class DrawsTwice(CoupledVerifier):
    """Draws twice, and keeps whichever draw accepts more of the tree."""

    def verify(self, draft, logp, keys):
        first = super().verify(draft, logp, keys)
        second = super().verify(draft, logp, jax.vmap(jax.vmap(lambda key: jax.random.fold_in(key, 1)))(keys))
        return jax.tree.map(lambda a, b: jnp.where(first.accepted >= second.accepted, a, b), first, second)


class ArgmaxScoredAsSampled(ModelDrafter):
    def propose(self, params, state, context, width):
        draft, state = super().propose(params, state, context, width)
        return replace(draft, tokens=draft.logq.argmax(-1)), state


class _Unfiltered(Context):
    def draw(self, logits, step, drafts=None):
        return super().draw(logits, step, drafts)[0], logits


class ScoredBeforeFiltering(ModelDrafter):
    def propose(self, params, state, context, width):
        return super().propose(params, state, _Unfiltered(**vars(context)), width)


class KeepsFirstDraft(TokenVerifier):
    """Wrong even when greedy."""

    def verify(self, draft, logp, keys):
        return super().verify(draft, logp.at[:, 0].set(draft.logq[:, 0]), keys)


class DropsUnsureDrafts(ModelDrafter):
    """Whether a token is valid depends on the token itself."""

    def propose(self, params, state, context, width):
        draft, state = super().propose(params, state, context, width)
        return replace(draft, valid=sampling.value_at(jax.nn.softmax(draft.logq), draft.tokens) > 0.4), state


class DrawsInBfloat16(Drafter):
    def __init__(self, model):
        self.params = model.params

    def propose(self, params, state, context, width):
        logits = jnp.broadcast_to(params[0, 0], (len(context.length), params.shape[-1]))
        token = jax.vmap(jax.random.categorical)(context._keys[:, 0], logits.astype(jnp.bfloat16))
        return Draft(token[:, None], logq=logits[:, None].astype(jnp.float32)), state
