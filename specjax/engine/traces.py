"""From a call's trace to the rounds of one request."""

import jax
import numpy as np

from specjax.engine.outputs import RequestOutput, RoundRecord
from specjax.engine.timing import Report
from specjax.utils.errors import SpecjaxError


def record_rounds(output: RequestOutput, report: Report, row: int, rows: int) -> None:
    """As far as the request's end. `rows` is the number of requests that shared the call."""
    trace, own = report.trace, (slice(report.rounds), row)
    fields = trace.tokens, trace.count, trace.failed, trace.at_leaf
    counts = trace.proposed, trace.accepted, trace.scored, trace.width
    metrics = {name: values[own].astype(float).tolist() for name, values in trace.metrics.items()}
    # Copies, or a request's notes would keep every call's whole trace alive.
    notes, structure = jax.tree.flatten(trace.notes)
    notes = [np.array(leaf[own]) for leaf in notes]

    columns = zip(*(field[own].tolist() for field in fields + counts), strict=True)
    for index, (nodes, count, failed, at_leaf, proposed, accepted, scored, width) in enumerate(columns):
        if failed:
            output.failure = (
                "the target's logits are not finite, or no token is allowed; check its weights for NaN or "
                "infinity, and that logit_bias, the grammar and any processors leave a token"
            )
            return
        tokens = nodes[:count]
        if min(tokens, default=0) < 0:
            raise SpecjaxError(f"the verifier gave the token id {min(tokens)}; mend `verify`")
        measured = RoundRecord(
            scored=scored,
            width=width,
            seconds=report.seconds / report.rounds,
            rows=rows,
            notes=jax.tree.unflatten(structure, [leaf[index] for leaf in notes]),
            metrics={name: values[index] for name, values in metrics.items()},
        )
        if trace.logprobs is not None and (top := output.request.params.logprobs) is not None:
            for chosen, ids, values in zip(
                *(x[index, row, :count].tolist() for x in trace.logprobs), strict=True
            ):
                output.logprobs.append((chosen, dict(zip(ids[:top], values[:top], strict=True))))
        output.add_round(tokens, proposed, accepted, at_leaf, measured)
        if output.finish_reason:
            return


def tokens_of(report: Report, row: int) -> list[int]:
    tokens, counts = (x[: report.rounds, row] for x in (report.trace.tokens, report.trace.count))
    return tokens[np.arange(tokens.shape[1]) < counts[:, None]].tolist()
