"""One answer from the real loop, with a table for each stage of its rounds."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float32

from specjax.api.prompts import Prompt
from specjax.api.requests import requests_for
from specjax.core.protocols import Draft
from specjax.core.sampling import value_at
from specjax.inputs.config_files import ConfigSource
from specjax.study.bench import Bench
from specjax.study.cells import CONTROLLED
from specjax.study.config import Experiment, read_experiment
from specjax.utils.errors import SpecjaxError

CANDIDATES, GAMMA = 3, 4


@dataclass(frozen=True)
class Walk:
    """Frames that are indexed by round, from 1."""

    text: str
    draft: pd.DataFrame
    verify: pd.DataFrame
    accept: pd.DataFrame
    resample: pd.DataFrame
    repeat: pd.DataFrame
    reasoning: str | None = None  # the thought before `text`, if there was one


def _notes(draft: Draft, logp: Float32[Array, "B N V"]) -> dict[str, Any]:
    assert draft.logq is not None and draft.valid is not None
    p, q = jax.nn.softmax(logp), jax.nn.softmax(draft.logq) * draft.valid[..., None]
    residual = jnp.maximum(p - jnp.pad(q, ((0, 0), (0, 1), (0, 0))), 0)
    return {
        "tokens": draft.tokens,
        "p": value_at(p[:, :-1], draft.tokens),
        "q": value_at(q, draft.tokens),
        "favourites": jax.lax.top_k(p, CANDIDATES),
        "residual": jax.lax.top_k(residual / residual.sum(-1, keepdims=True), CANDIDATES),
    }


def _one_cell(config: ConfigSource, changes: dict[str, Any]) -> Experiment:
    asked = read_experiment(config, changes)
    asked.leave_out("a walk-through", "prompts", "categories", "rename", "per_category", "column", "on_error")
    usual = {"gamma": GAMMA, "verifier": "token"}
    changes = changes | {key: x for key, x in usual.items() if key not in asked.changed | asked.typed}
    experiment = read_experiment(config, changes | {"concurrency": None, "rate": None})
    if any(cell.gamma == CONTROLLED or cell.verifier != "token" for cell in experiment.cells):
        raise SpecjaxError(
            "a walk-through shows a chain of drafts under the token verifier; "
            "give verifier='token' and a number as gamma, or set neither"
        )
    if len(cells := experiment.cells) > 1:
        key = next(key for key, label in cells[0].columns.items() if label != cells[1].columns[key])
        raise SpecjaxError(
            f"a walk-through shows one way of decoding, and {key} has several values; give one"
        )
    return experiment


def walk_through(prompt: Prompt, config: ConfigSource = None, **changes: Any) -> Walk:
    """Decodes one answer with a chain of `gamma` drafts (4) under the token verifier, for study by hand.

    It takes a config's keys, with one value each, and gives a table for each stage of the rounds.
    """
    bench = Bench(_one_cell(config, changes))
    (cell,) = bench.experiment.cells
    target, options = bench.target(cell), bench.decoding(cell) | {"seed": bench.experiment["seed"][0]}
    (output,) = bench.answer(cell, requests_for(target, [prompt], **options), _notes)
    tokenizer = target.tokenizer

    def decoded(*tokens: Any) -> str:
        return repr(tokenizer.decode(list(map(int, tokens)))) if tokenizer else " ".join(map(str, tokens))

    def listed(top: Any, node: int) -> str:
        return ", ".join(
            f"{decoded(t)} {x:.2f}" for x, t in zip(top[0][node], top[1][node], strict=True) if x > 0
        )

    drafts, draws, rounds, done = [], [], [], 0
    for number, record in enumerate(output.rounds, 1):
        notes, kept = record.notes, output.tokens[done : (done := done + record.tokens)]
        for at in range(record.proposed):
            p, q = notes["p"][at], notes["q"][at]
            fate = ("accepted", "rejected", "discarded")[np.sign(at - record.accepted) + 1]
            favourites = listed(notes["favourites"], at)
            drafts.append(
                [number, at + 1, decoded(notes["tokens"][at]), q, p, favourites, min(1, p / q), fate]
            )
        if record.tokens > record.accepted:
            source = "max(p - q, 0)" if record.accepted < record.proposed else "p"
            draws.append([number, source, listed(notes["residual"], record.accepted), decoded(kept[-1])])
        rounds.append([number, record.accepted, record.tokens, decoded(*kept)])

    def frame(rows: list[list], *columns: str) -> pd.DataFrame:
        return pd.DataFrame(rows, columns=["round", *columns]).set_index("round")

    table = frame(drafts, "position", "token", "q", "p", "target's favourites", "chance", "fate")
    return Walk(
        text=output.result().text,
        reasoning=output.reasoning,
        draft=table[["position", "token", "q"]],
        verify=table[["position", "token", "p", "target's favourites"]],
        accept=table[["position", "token", "p", "q", "chance", "fate"]],
        resample=frame(draws, "drawn from", "likeliest there", "token"),
        repeat=frame(rounds, "accepted", "tokens", "text"),
    )
