"""How the loop asks either kind of policy, or none, about a round's width."""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.core import validation
from specjax.core.protocols import BatchPolicy, Choice, Context, Draft, Metrics, Policy, PyTree
from specjax.core.state import Round

FIXED = Choice(0, None, True)


def widths(policy: Policy | BatchPolicy, rows: int) -> tuple[int, ...]:
    if isinstance(policy, Policy):
        return tuple(sorted({0, *map(int, policy.widths), int(policy.max_gamma)}))
    return policy.widths(rows)


def choose(policy: Policy | BatchPolicy | None, params: PyTree, state: PyTree, context: Context) -> Choice:
    if not isinstance(policy, Policy):
        return FIXED if policy is None else policy.choose(params, state, context.active)
    lengths = jnp.asarray(policy.choose(params, state, context))
    if lengths.ndim:
        validation.require_shape("the policy's choice", lengths, context.active.shape, "`choose`")
    lengths = jnp.where(context.active, lengths, 0).clip(0, policy.max_gamma).astype(jnp.int32)
    too_narrow = jnp.array(widths(policy, len(lengths))) < lengths.max()
    return Choice(too_narrow.sum(dtype=jnp.int32), None, jnp.array(True), lengths)


def update(
    policy: Policy | BatchPolicy | None,
    params: PyTree,
    state: PyTree,
    record: Round,
    path: Int[Array, "B N"],
    draft: Draft,
    width: int,
) -> tuple[PyTree, Metrics]:
    if policy is None:
        return None, {}
    if width + 1 < path.shape[1]:  # a grammar's forced tokens say nothing about the drafter
        none = jnp.zeros_like(record.count)
        record, path = replace(record, proposed=none, accepted=none), path[:, :1]
    if isinstance(policy, Policy):
        state = policy.update(params, state, record.proposed, record.accepted)
        return state, policy.metrics(state)
    return policy.update(state, width, path[:, 1:], jnp.asarray(draft.steps), record.scored - 1), {}
