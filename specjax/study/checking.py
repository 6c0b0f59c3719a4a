"""Is this pair worth using, and at which gamma? A short measurement, and a prediction from it."""

import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Float

from specjax.core.protocols import PyTree
from specjax.core.state import Params, State
from specjax.drafters.translated import TranslatedDrafter
from specjax.engine.batch import LOW_LATENCY_SECONDS
from specjax.engine.outputs import RequestOutput, RoundRecord
from specjax.engine.request import Request, shape_of
from specjax.engine.runner import ModelRunner
from specjax.inputs.config_files import ConfigSource
from specjax.runs.intervals import Estimate, bootstrap, rate
from specjax.study.bench import Bench, reached
from specjax.study.cells import AUTO, CONTROLLED, Cell
from specjax.study.config import read_with_plain_logits
from specjax.utils.errors import SpecjaxError
from specjax.utils.values import checked_number

log = logging.getLogger(__name__)

SECONDS, GAMMAS = 40.0, (2, 4, 6)
AUTO_SHARE = 0.75  # of those seconds, spent on gamma auto as well
OVERTIME = 1.5  # times the seconds asked for, to reach every category
SHORTEST_ANSWER, LONGEST_ANSWER, USUAL_TOKENS_PER_ROUND = 16, 256, 3
LEAST_CYCLES, MOST_ANSWERS = 4, 200  # past that many answers, more would change nothing
LEAST_VERIFY_COST = 0.8
WORTHWHILE = 1.05  # a smaller gain does not pay for the draft's memory and prefill


@dataclass(frozen=True)
class Prediction:
    """For one drafter, verifier, temperature and batch size. Costs are in plain steps."""

    title: str
    tokenizers: str
    alpha: Estimate
    prompts: int
    tokens: int
    plain_seconds: float
    draft_cost: float
    by_gamma: pd.DataFrame
    auto: Estimate | None = None  # the speed-up of gamma "auto", if the config has it

    @property
    def recommendation(self) -> str:
        best = self.by_gamma.loc[self.by_gamma.speedup.idxmax()]
        gain = f"{best.speedup:.2f} times plain decoding's speed"
        if self.auto and self.auto.value >= max(WORTHWHILE, best.low):
            gain = f"{self.auto.value:.2f} times plain decoding's speed"
            if self.auto.low > 1:
                return f"Speculate with gamma auto, for about {gain}."
            return f"Unclear: gamma auto gave {gain}, on too little text. Try more prompts or --seconds."
        if self.by_gamma[["speedup", "high"]].max(axis=None) < WORTHWHILE:
            return f"Do not speculate: the best gamma tried gives {gain}."
        if not best.low > 1 or best.speedup < WORTHWHILE:
            return f"Unclear: gamma {best.gamma:.0f} may give {gain}, or lose. Try more prompts or --seconds."
        is_edge = len(self.by_gamma) > 1 and best.gamma == self.by_gamma.gamma.max()
        hint = " A longer draft may be better." if is_edge else ""
        return f"Speculate with gamma {best.gamma:.0f}, for about {gain}.{hint}"

    def __repr__(self) -> str:
        lines = [
            self.title,
            f"Tokenizers   {self.tokenizers}",
            f"Sample       {self.tokens:,} tokens, from {self.prompts} prompt(s)",
            f"alpha        {str(self.alpha) or 'nothing was drafted'}",
            f"Plain step   {self.plain_seconds * 1e3:.3g} ms",
            f"Draft step   {self.draft_cost:.2f} plain steps",
            "",
            "gamma   verify cost   round cost   tokens per round   predicted speed-up [95% interval]",
        ]
        for row in self.by_gamma.itertuples():
            costs = f"{row.verify_cost:11.2f}   {row.round_cost:10.2f}   {row.tokens_per_round:16.2f}"
            lines.append(f"{row.gamma:5}   {costs}   {Estimate(row.speedup, row.low, row.high)}")
        if self.auto:
            lines.append(f"{'auto':>5}   {'measured, with its own cheap drafts':>42}   {self.auto}")
        if self.by_gamma.verify_cost.min() < LEAST_VERIFY_COST:
            lines.append("Verifying cannot cost so little: the timings are noisy. Is the machine busy?")
        return "\n".join([*lines, "", self.recommendation])


def check(config: ConfigSource = None, *, seconds: float = SECONDS, **changes: object) -> list[Prediction]:
    """As `specjax check`. Each drafter, verifier, temperature and batch size decodes for `seconds`."""
    seconds = checked_number("seconds", seconds, (False, 0, 1e6))
    if jax.process_count() > 1:
        raise SpecjaxError("a check runs on one host; start a single process, or use `specjax run`")
    bench = Bench(read_with_plain_logits("a check", config, changes))
    gammas = {cell.gamma for cell in bench.experiment.cells} - {CONTROLLED}
    gammas |= set(GAMMAS if len(gammas) <= 1 else ())
    rivals = defaultdict(list)  # cells that differ only in gamma
    for cell in (each.at_full_batch for each in bench.experiment.cells):
        rivals[Cell.of({k: x for k, x in cell.columns.items() if k != "policy"} | {"gamma": 1})].append(cell)
    if any(cell.gamma == CONTROLLED and cell.gamma_name != AUTO for cell in bench.experiment.cells):
        log.warning("A check leaves out policies other than auto; `specjax run` measures them")
    predictions = []
    for fixed, cells in rivals.items():
        predictions.append(_Trial(bench, fixed, sorted(gammas)).predict(seconds))
        for cell in {cell for cell in cells if cell.gamma_name == AUTO}:
            auto = _Trial(bench, cell, [CONTROLLED]).speedup(seconds * AUTO_SHARE)
            predictions[-1] = replace(predictions[-1], auto=auto)
    return predictions


class _Trial:
    """The widths take turns on the same texts, with a plain step between, so drift falls on all alike."""

    def __init__(self, bench: Bench, cell: Cell, gammas: list[int]) -> None:
        self.bench, self.cell = bench, cell
        self.runners = {gamma: bench.runner(cell._replace(gamma=gamma)) for gamma in gammas}
        self.plain = bench.runner(cell.baseline)
        self.engine = bench.new_engine(cell._replace(gamma=gammas[-1]), cell.batch_size)
        self.batch = self.engine.batch
        self.requests: Iterator[Request] = itertools.repeat(bench.warm_up_request(cell, 1))
        self.full_length = min(LONGEST_ANSWER, bench.experiment.value(cell, "max_new_tokens"))
        self.widths: dict[RequestOutput, list[int]] = defaultdict(list)  # of each of its rounds

    def _filled(self) -> State:
        while self.batch.free_slots:
            self.engine.add(self.bench.new_output(self.cell, next(self.requests)))
            self.engine.admit()
        assert self.batch.state is not None
        return self.batch.state

    def _plain_step(self, rounds: int) -> float:
        """Seconds for one, on the same texts. It is then forgotten: cut off the cache, or run on a copy."""
        state = self._filled()
        capacity = shape_of(state).capacity
        is_lent = self.plain.loop.target.can_cut_back(capacity, capacity - rounds)
        cache = state.cache if is_lent else jax.tree.map(jnp.copy, state.cache)
        borrowed = jax.block_until_ready(State(jax.tree.map(jnp.copy, state.rows), cache, None))
        started = self.plain.clock()
        borrowed, _, rounds = self.plain.run(borrowed, rounds)
        self.batch.state = replace(state, cache=borrowed.cache) if is_lent else state
        return (self.plain.clock() - started) / rounds

    def _round(self, gamma: int, rounds: int) -> float:
        """Seconds for one."""
        self._filled()
        self.batch.runner, running = self.runners[gamma], list(self.batch.running.values())
        if failed := [each.failure for each in self.engine.step(rounds) if each.failure]:
            raise SpecjaxError(failed[0])
        for each in running:
            self.widths[each] += [gamma] * (len(each.rounds) - len(self.widths[each]))
        return running[0].rounds[-1].seconds

    def _cycle(self, rounds: int) -> list[float]:
        return [self._plain_step(rounds), *(self._round(gamma, rounds) for gamma in self.runners)]

    def _measure(self, seconds: float) -> tuple[Float[np.ndarray, " widths"], list[RequestOutput]]:
        """Seconds for a plain step and for a round of each width, and the answers that count.

        Categories differ so much that each must have its turn. So answers are cut to a length at which
        all should fit, and a last turn that only some have had is left out.
        """
        self._plain_step(1)
        warm, clock = self._cycle(1), self.plain.clock
        self.widths.clear()
        categories = len({each.category for each in self.bench.conversations(self.cell)})
        tokens = seconds / sum(warm) * len(self.runners) * self.cell.batch_size * USUAL_TOKENS_PER_ROUND
        budget = min(max(int(tokens / categories), SHORTEST_ANSWER), self.full_length)
        self.requests = self.bench.first_turns(self.cell, max_new_tokens=budget)

        rounds, started = max(1, min(4, int(LOW_LATENCY_SECONDS / warm[0]))), clock()
        cycles: list[list[float]] = []
        while True:
            cycles.append(self._cycle(rounds))
            ended = list(itertools.takewhile(lambda each: each.finish_reason, self.widths))
            whole_turns = ended[: len(ended) // categories * categories]
            left = seconds * (1 if whole_turns else OVERTIME) - (clock() - started)
            if len(cycles) >= LEAST_CYCLES and (left < 0 or len(whole_turns) >= MOST_ANSWERS):
                return np.mean(cycles, 0), whole_turns or ended or list(self.widths)
            log.info("Measuring: at most %.0f s left", max(left, 0))

    def speedup(self, seconds: float) -> Estimate:
        """Of the one way of decoding that this trial has, as measured."""
        (plain_seconds, round_seconds), answers = self._measure(seconds)
        counts: dict[tuple, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for each in answers:
            counts[tuple(each.request.prompt)] += len(each.tokens), len(each.rounds)
        tokens = rate(np.array([*counts.values()]))
        return Estimate(*(x * plain_seconds / round_seconds for x in tokens))

    def predict(self, seconds: float) -> Prediction:
        (plain_seconds, *round_seconds), answers = self._measure(seconds)
        by_prompt = defaultdict(list)  # another answer to a prompt is not another prompt
        for each in answers:
            length = len(each.tokens) if each.finish_reason in ("eos", "stop") else self.full_length
            by_prompt[tuple(each.request.prompt)].append(counts_of(each.rounds, self.widths[each], length))
        counts = np.array([np.mean(own, 0) for own in by_prompt.values()])
        draft_cost = self._draft_cost()

        rows = []
        for gamma, cost in zip(self.runners, np.divide(round_seconds, plain_seconds), strict=True):
            tokens = bootstrap(counts, tokens_per_round(gamma))
            rows.append([gamma, cost - gamma * draft_cost, cost, tokens.value, *(x / cost for x in tokens)])
        names = ["gamma", "verify_cost", "round_cost", "tokens_per_round", "speedup", "low", "high"]
        drafted, cell = counts[counts[:, 5] > 0], self.cell
        return Prediction(
            title=f"{self.bench.target(cell).name} with {cell.draft}, {cell.verifier}, "
            f"temperature {cell.temperature:g}, batch {cell.batch_size}{cell.others_in_words}",
            tokenizers=self._tokenizers(),
            alpha=rate(drafted[:, 4:6]),
            prompts=len(counts),
            tokens=sum(len(each.tokens) for each in answers),
            plain_seconds=plain_seconds,
            draft_cost=draft_cost,
            by_gamma=pd.DataFrame(rows, columns=names),
        )

    def _draft_cost(self) -> float:
        """Times `propose` alone. That spoils the drafter's state, so it comes last."""
        runner, state = self.batch.runner, self._filled()
        rows, drafter_state, ratios = state.rows, state.drafter, []
        propose = _proposer(runner)
        for _ in range(1 + LEAST_CYCLES):
            cache, started = self._filled().cache, time.perf_counter()  # a plain step uses it up
            _, drafter_state = jax.block_until_ready(
                propose(runner.params, drafter_state, State(rows, cache, None))
            )
            ratios.append((time.perf_counter() - started) / self._plain_step(1))
        return float(np.median(ratios[1:])) / runner.loop.width

    def _tokenizers(self) -> str:
        draft, target = self.bench.setup(self.cell).draft, self.bench.target(self.cell)
        if not hasattr(draft, "tokenizer"):
            return "the drafter has none of its own"
        if draft.tokenizer is None or target.tokenizer is None:
            return f"not compared, as the {'draft' if draft.tokenizer is None else 'target'} comes with none"
        if isinstance(drafter := self.batch.runner.loop.drafter, TranslatedDrafter):
            shared, size = int((drafter.params.columns >= 0).sum()), len(target.tokenizer)
            return f"different: it drafts the {shared:,} of the target's {size:,} that it has"
        return f"compatible: {min(len(draft.tokenizer), len(target.tokenizer)):,} ids mean the same to both"


def _proposer(runner: ModelRunner) -> Callable:
    loop = runner.loop

    def propose(params: Params, state: PyTree, others: State) -> PyTree:
        keys = jax.random.split(jax.random.key(0), (len(others.rows.length), loop.width + 1))
        context = loop.context(params, others, keys)
        return loop.drafter.propose(params.drafter, state, context, loop.width)

    return jax.jit(propose, donate_argnums=1)


def counts_of(records: list[RoundRecord], widths: list[int], length: int) -> list[float]:
    """First drafts accepted and possible, later ones likewise, the two sums of alpha, and the length.

    If an answer was cut short of `length`, its later half stands for the rest: openings are easier to draft.
    """
    tokens, accepted = np.array([(record.tokens, record.accepted) for record in records]).T
    possible = np.minimum(widths, tokens)  # an answer's end rejects nothing
    overlaps = [record.notes[: reached(record)] for record in records]
    first, later = np.minimum(accepted, 1), np.maximum(accepted - 1, 0)
    unseen, starts = max(length - tokens.sum(), 0), tokens.cumsum() - tokens
    is_late = starts >= min(tokens.sum() / 2, starts[-1])
    of_alpha = [*map(sum, overlaps)], [*map(len, overlaps)]
    columns = first, np.ones_like(first), later, possible - 1, *of_alpha, tokens
    return (np.array(columns, float) @ (1 + is_late * unseen / tokens[is_late].sum())).tolist()


def tokens_per_round(gamma: int) -> Callable[[Float[np.ndarray, "samples P 7"]], np.ndarray]:
    """From two rates: a round's first draft mostly follows a rejection, and fares worse than the rest."""

    def statistic(samples: np.ndarray) -> np.ndarray:
        first, rounds, later, later_possible, _, _, length = samples.mean(1).T
        position = np.arange(1, gamma + 1)[:, None]
        kept = first / rounds * (later / np.maximum(later_possible, 1e-9)) ** (position - 1)
        endless = 1 + kept.sum(0)
        overshoot = (position * kept).sum(0) / endless  # what the last round would add past an answer's end
        return endless * length / (length + overshoot)

    return statistic
