"""`Decoder.sampler`: turns sampling options into a pure function of weights, a key and prompts."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from specjax.api.prompts import as_list
from specjax.core import sampler
from specjax.core.protocols import PyTree
from specjax.core.state import Params, Rows
from specjax.engine.request import Request, request_params, rows_of
from specjax.engine.runner import ModelRunner
from specjax.kernels.cache import SLOT_BLOCK
from specjax.kernels.devices import untraced
from specjax.utils.errors import SpecjaxError

Sample = Callable[[Params, PRNGKeyArray, Int[Array, "B P"], Int[Array, " B"]], sampler.Samples]
_ONLY_FOR_GENERATE = {
    "seed": "give the function a key",
    "n": "repeat the prompts",
    "logprobs": "read `logprobs` of the result",
    "trace": "use `generate`",
    "on_error": "read `failed` of the result",
    **dict.fromkeys(("raw", "system", "chat_template_kwargs"), "apply it as you tokenize the prompts"),
}
_FOR_ALL_ROWS = ("eos_token_ids", "stop")  # lists that are not one value for each prompt


def rows_described(options: dict[str, object]) -> int:
    """How many rows the options' lists are for, or 1 if they are the same for all."""
    for name in options.keys() & _ONLY_FOR_GENERATE.keys():
        raise SpecjaxError(f"a sampler takes no {name}; {_ONLY_FOR_GENERATE[name]}")
    return max([1, *(len(as_list(x) or ()) for name, x in options.items() if name not in _FOR_ALL_ROWS)])


def make_sampler(runner: ModelRunner, requests: Sequence[Request]) -> Sample:
    """`requests` have the settings, of each row or of all. Their prompts and seeds go unused."""
    if requests[0].params.stop:
        raise SpecjaxError("a sampler cannot see stop strings; give stop=[], and use eos_token_ids")
    if any(request.automaton and request.thought_marks for request in requests):
        raise SpecjaxError(
            "a sampler cannot tell whether a prompt opens a thought, which a grammar would have to wait for; "
            "use `generate`, or turn thinking off in the prompts and give separate_reasoning=False"
        )
    runner = runner.for_requests(requests)
    loop, most_tokens = runner.loop, max(request.budget for request in requests)

    def sample(
        params: Params, key: PRNGKeyArray, tokens: Int[Array, "B P"], lengths: Int[Array, " B"]
    ) -> sampler.Samples:
        tokens, lengths = jnp.asarray(tokens), jnp.asarray(lengths)
        _require_prompts(tokens, lengths, len(requests))
        (count, longest), params = tokens.shape, jax.lax.stop_gradient(params)
        capacity = -(-(longest + most_tokens + loop.widest + 1) // SLOT_BLOCK) * SLOT_BLOCK
        if runner.measures_costs:
            costs = untraced(lambda: _measured_costs(runner, count))
            params = params._replace(policy=params.policy._replace(costs=costs))

        def for_each_row(array: Array) -> Array:
            return jnp.broadcast_to(array, (count, *array.shape[1:]))

        settings = jax.tree.map(for_each_row, rows_of(requests, capacity, loop.target.logit_width))
        rows, is_bad = _with_prompts(settings, key, tokens, lengths, loop.target.vocabulary, runner.context)
        state = loop.init(rows)
        if state.processors is not None:
            described = jax.tree.map(lambda x: x[: len(requests)], state.processors.request_params)
            own = jax.tree.map(for_each_row, request_params(requests, described))
            state = replace(state, processors=replace(state.processors, request_params=own))
        spread = jax.tree.map(lambda leaf: leaf.sharding, runner.layout(count, capacity))
        state = jax.lax.with_sharding_constraint(state, spread)
        state = sampler.prefilled(loop, params, state, longest, runner.backend.prefill_chunk)
        samples = sampler.decoded(loop, params, state, most_tokens)
        failed = samples.failed | is_bad
        return samples._replace(failed=failed, logprobs=jnp.where(failed[:, None], jnp.nan, samples.logprobs))

    return sample


def _measured_costs(runner: ModelRunner, rows: int) -> PyTree:
    with runner.runtime.lock:
        runner.prepare(rows := runner.rows_for(rows, rows))
        return jax.device_get(runner.policy_params(rows).costs)


def _require_prompts(tokens: Array, lengths: Array, described: int) -> None:
    are_integers = all(jnp.issubdtype(x.dtype, jnp.integer) for x in (tokens, lengths))
    if tokens.ndim != 2 or not tokens.size or lengths.shape != tokens.shape[:1] or not are_integers:
        raise SpecjaxError(
            f"tokens are {jax.typeof(tokens)} and lengths {jax.typeof(lengths)}; "
            "give integers [rows, longest prompt], padded on the right, and [rows]"
        )
    if described not in (1, len(tokens)):
        raise SpecjaxError(f"the sampler's options are lists for {described} prompts; give as many rows")


def _with_prompts(
    rows: Rows, key: PRNGKeyArray, tokens: Array, lengths: Array, vocabulary: int, context: int
) -> tuple[Rows, Array]:
    """Also which prompts are empty, too long, or have an id out of range. Their rows stay idle."""
    (count, longest), budgets = tokens.shape, rows.limit - rows.length
    is_prompt = jnp.arange(longest) < lengths[:, None]
    is_bad = (lengths < 1) | (lengths > min(longest, context - 1))
    is_bad |= (is_prompt & ((tokens < 0) | (tokens >= vocabulary))).any(1)
    is_prompt, lengths = is_prompt & ~is_bad[:, None], jnp.where(is_bad, 1, lengths).astype(jnp.int32)
    tokens = jnp.where(is_prompt, tokens, 0).astype(jnp.int32)
    return replace(
        rows,
        tokens=jnp.zeros_like(rows.tokens).at[:, :longest].set(tokens),
        length=lengths,
        prompt_length=lengths,
        limit=jnp.minimum(lengths + budgets, context),
        active=~is_bad & (budgets > 0),
        seed=jax.random.bits(key, (count, 2), jnp.uint32),
        seen=jnp.zeros_like(rows.seen).at[jnp.arange(count)[:, None], tokens].max(is_prompt),
    ), is_bad
