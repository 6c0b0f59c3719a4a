"""How the loop asks either kind of policy, or none, about a round's width."""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.core import validation
from specjax.core.protocols import BatchPolicy, Choice, Context, Draft, Metrics, Policy, PyTree
from specjax.core.state import Round, State

FIXED = Choice(0, None, True)


def widths(policy: Policy | BatchPolicy, rows: int) -> tuple[int, ...]:
    if isinstance(policy, Policy):
        return tuple(sorted({0, *map(int, policy.widths), int(policy.max_gamma)}))
    return policy.widths(rows)


def choose(
    policy: Policy | BatchPolicy | None,
    params: PyTree,
    state: State,
    context: Context,
    unread: Int[Array, " B"] | int,
) -> Choice:
    if policy is None:
        return FIXED
    if not isinstance(policy, Policy):
        left = state.rows.limit - state.rows.length
        return policy.choose(params, state.policy, context.active, state.experience, unread, left)
    lengths = jnp.asarray(policy.choose(params, state.policy, context))
    if lengths.ndim:
        validation.require_shape("the policy's choice", lengths, context.active.shape, "`choose`")
    lengths = jnp.where(context.active, lengths, 0).clip(0, policy.max_gamma).astype(jnp.int32)
    too_narrow = jnp.array(widths(policy, len(lengths))) < lengths.max()
    return Choice(too_narrow.sum(dtype=jnp.int32), None, jnp.array(True), lengths)


def update(
    policy: Policy | BatchPolicy | None,
    params: PyTree,
    state: State,
    record: Round,
    path: Int[Array, "B N"],
    draft: Draft,
    width: int,
) -> tuple[PyTree, PyTree, Metrics]:
    """The policy's state, its experience and its metrics."""
    if policy is None:
        return None, None, {}
    if width + 1 < path.shape[1]:  # a grammar's forced tokens say nothing about the drafter
        none = jnp.zeros_like(record.count)
        record, path = replace(record, proposed=none, accepted=none), path[:, :1]
    if isinstance(policy, Policy):
        own = policy.update(params, state.policy, record.proposed, record.accepted)
        return own, None, policy.metrics(own)
    steps = jnp.asarray(draft.steps)
    return *policy.update(state.policy, state.experience, width, path[:, 1:], steps, record.scored), {}
