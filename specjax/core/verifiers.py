"""Three exact ways to accept and resample. docs/how-it-works/decoding.md gives the reasoning."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int, Key

from specjax.core import trees
from specjax.core.protocols import Draft, Verdict, Verifier
from specjax.core.sampling import argmax, draw, value_at


def _probabilities(
    draft: Draft, logp: Float32[Array, "B N V"]
) -> tuple[Float32[Array, "B N V"], Float32[Array, "B N V"]]:
    """p and q at each node. q is zero where nothing was drafted, which makes the residual there p itself."""
    assert draft.valid is not None and draft.logq is not None
    q = jnp.where(draft.valid[..., None], jax.nn.softmax(draft.logq), 0)
    return jax.nn.softmax(logp), jnp.pad(q, ((0, 0), (0, 1), (0, 0)))


def _ratios(draft: Draft, p: Float32[Array, "B N V"], q: Float32[Array, "B N V"]) -> Float32[Array, "B W"]:
    """p(x)/q(x) for each draft x, and zero where there is none."""
    p_drafted, q_drafted = value_at(p[:, :-1], draft.tokens), value_at(q[:, :-1], draft.tokens)
    return jnp.where(q_drafted > 0, p_drafted / q_drafted, 0)


def _uniforms(keys: Key[Array, "B N"]) -> Float32[Array, "B W"]:
    return jax.vmap(jax.vmap(lambda key: jax.random.uniform(key, dtype=jnp.float32)))(keys[:, :-1])


def _leading(kept: Bool[Array, "B W"]) -> Int[Array, " B"]:
    return jnp.cumprod(kept, axis=1).sum(1)


def _resample(
    accepted: Int[Array, " B"],
    residual: Float32[Array, "B N V"],
    p: Float32[Array, "B N V"],
    keys: Key[Array, "B N"],
) -> Verdict:
    residual, p = (
        jnp.take_along_axis(x, accepted[:, None, None], 1, mode="clip")[:, 0] for x in (residual, p)
    )
    # Rounding can reject a draft although q equals p, and leave no residual.
    residual = jnp.where(residual.max(-1, keepdims=True) > 0, residual, p)
    return Verdict(accepted, draw(jnp.log(residual), keys[:, -1]))


class TokenVerifier(Verifier):
    """Judges drafts one at a time, and stops at the first rejection (Leviathan et al.; Chen et al., 2023)."""

    def verify(self, draft: Draft, logp: Float32[Array, "B N V"], keys: Key[Array, "B N"]) -> Verdict:
        p, q = _probabilities(draft, logp)
        accepted = _leading(_uniforms(keys) < _ratios(draft, p, q))
        return _resample(accepted, jnp.maximum(p - q, 0), p, keys)


class BlockVerifier(Verifier):
    """Judges each prefix as a whole, and keeps the longest that passes (Sun et al., 2024)."""

    def verify(self, draft: Draft, logp: Float32[Array, "B N V"], keys: Key[Array, "B N"]) -> Verdict:
        p, q = _probabilities(draft, logp)
        weights = [jnp.ones(len(p), jnp.float32)]
        for ratio in _ratios(draft, p, q).T:
            weights.append(jnp.minimum(1, weights[-1] * ratio))
        weight = jnp.stack(weights, axis=1)
        residual = jnp.maximum(weight[..., None] * p - q, 0)
        mass = residual.sum(-1)[:, 1:]
        passes = _uniforms(keys) * (mass + (1 - weight[:, 1:])) < mass
        accepted = jnp.where(passes, jnp.arange(1, p.shape[1]), 0).max(1, initial=0)
        return _resample(accepted, residual, p, keys)


class CoupledVerifier(Verifier):
    """The target draws with the draft's own noise. Drafts pass while they agree (Daliri et al., 2024)."""

    shares_noise = takes_trees = True

    def verify(self, draft: Draft, logp: Float32[Array, "B N V"], keys: Key[Array, "B N"]) -> Verdict:
        valid = jnp.asarray(draft.valid)
        if draft.parents is None:
            chosen = draw(logp, keys)
            accepted = _leading(valid & (draft.tokens == chosen[:, :-1]))
            return Verdict(accepted, value_at(chosen, accepted))

        def descend(walk: tuple[Verdict, Array]) -> tuple[Verdict, Array]:
            # Only the nodes on the way need a draw, and noise is the dearest part of one.
            depth, node = walk[0].accepted, jnp.asarray(walk[0].last)
            token = draw(
                trees.pick(logp, node[:, None])[:, 0], jax.vmap(lambda row, at: row[at])(keys, depth)
            )
            is_next = (draft.parents == node[:, None]) & (draft.tokens == token[:, None]) & valid
            found = is_next.any(1)
            return Verdict(
                depth + found, token, jnp.where(found, argmax(is_next * 1.0) + 1, node)
            ), found.any()

        root = jnp.zeros(len(logp), jnp.int32)
        return jax.lax.while_loop(
            lambda walk: walk[1], descend, (Verdict(root, root, root), jnp.array(True))
        )[0]


VERIFIERS: dict[str, Verifier] = {
    "token": TokenVerifier(),
    "block": BlockVerifier(),
    "coupled": CoupledVerifier(),
}
