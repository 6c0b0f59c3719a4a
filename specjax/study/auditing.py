"""Is the output really the target's? docs/guides/checks.md explains each test."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import cast

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, Float32
from scipy import special

from specjax.core.loop import Loop
from specjax.core.protocols import Draft, Verifier
from specjax.drafters.model import ModelDrafter
from specjax.engine import hosts
from specjax.engine.controller import Controller
from specjax.engine.request import Request
from specjax.inputs.config_files import ConfigSource
from specjax.models.checkpoints.names import OwnModel
from specjax.study import evidence, metrics
from specjax.study.bench import Bench
from specjax.study.cells import CONTROLLED, FOLLOWS, Cell
from specjax.study.config import read_with_plain_logits
from specjax.study.evidence import Evidence
from specjax.study.folders import as_message
from specjax.study.simulation import TableModel, TableSampler
from specjax.study.verdicts import Finding, rows_of
from specjax.utils.errors import OutOfMemoryError, brief
from specjax.utils.files import Json
from specjax.utils.values import checked_number

log = logging.getLogger(__name__)

LEVEL, TOKENS = 0.01, 384
ANSWER_TOKENS = 64
FILTERED = {"temperature": 1.2, "top_k": 4, "top_p": 0.95}  # some faults show only under a filter
# XLA orders sums by shape, so two right passes can disagree by this much in a logit.
ROUNDING = {"float32": 1e-3, "bfloat16": 0.25}
CUT_OFF_SHARE = 0.02  # of tokens that such rounding may put on the wrong side of a filter's cut
Compared = tuple[Request, list[int], list[int]]  # with its plain tokens and its speculative ones


@dataclass(frozen=True)
class Audit:
    findings: dict[str, list[Finding]]  # by what was audited
    level: float

    @property
    def passed(self) -> bool:
        return all(each.passed is not False for findings in self.findings.values() for each in findings)

    def __repr__(self) -> str:
        lines = [line for name, found in self.findings.items() for line in (name, *(f"  {f}" for f in found))]
        ending = "Passed" if self.passed else "FAILED: the output is not the target's"
        ending += f". Exact decoding fails about {self.level:.2%} of audits by chance."
        return "\n".join([*lines, ending])


def audit(
    config: ConfigSource = None, *, tokens: int = TOKENS, level: float = LEVEL, **changes: object
) -> Audit:
    """As `specjax audit`. Each cell samples `tokens`. `level` is the false-alarm rate."""
    tokens = checked_number("tokens", tokens, (True, 1, 10**9))
    level = checked_number("level", level, (False, 1e-9, 1))
    bench = Bench(read_with_plain_logits("an audit", config, changes))
    # Each audit is of greedy output too, and samples at 1 unless it is given another temperature.
    groups = [
        dict.fromkeys(cell.at_full_batch._replace(temperature=cell.temperature or 1.0) for cell in cells)
        for cells in bench.experiment.by_target()
    ]
    varying = [key for key in ("temperature", "batch_size") if len({getattr(x, key) for x in groups[0]}) > 1]
    findings, share = {}, level / sum(map(len, groups))
    has_length = "max_new_tokens" in bench.experiment.changed | bench.experiment.typed
    for cells in groups:
        auditor = Auditor(bench, math.inf if has_length else ANSWER_TOKENS)
        for cell in cells:
            sampled = auditor.sampled(cell, tokens, share, bench.experiment["seed"][0])
            name = f"{bench.target(cell).name} with {cell.draft}, {cell.verifier}, gamma {cell.gamma_name}"
            name += "".join(f", {key} {getattr(cell, key):g}" for key in varying)
            greedy = auditor.greedy(cell, math.ceil(tokens / 2 / max(auditor.length(cell), ANSWER_TOKENS)))
            findings[name + cell.others_in_words] = [greedy, *sampled]
    return Audit(findings, level)


def draft_evidence(draft: Draft, logp: Float32[Array, "B N V"]) -> Evidence:
    return evidence.weigh(draft.logq, draft.tokens, draft.valid)


class VerifierTest:
    """Random tables give a verifier far more tokens than a real target could."""

    SIZE, ROWS, LENGTH = 16, 4096, 32

    def __init__(self, verifier: Verifier, gamma: int) -> None:
        random = np.random.default_rng(0)
        self._logits = random.normal(size=(1, self.SIZE, self.SIZE)).astype("f")
        draft = TableModel(self._logits + random.normal(0, 0.7, self._logits.shape).astype("f"))
        loop = Loop(TableModel(self._logits), ModelDrafter(draft), verifier, gamma)
        if gamma == CONTROLLED:
            policy = Controller(6 * self.ROWS, verifier.takes_trees, may_rest=False)
            loop = replace(loop, width=5, policy=policy)
        self._sample = TableSampler(loop)

    def p_value(self, seed: int) -> float:
        capacity, counts, distributions = self.LENGTH + self._sample.loop.width + 4, [], []
        for top_k in (self.SIZE, 4):
            own_seed = 2 * seed + (top_k == 4)
            answers, _ = self._sample([0, 0], self.LENGTH, self.ROWS, None, capacity, own_seed, top_k=top_k)
            texts = np.pad(answers, ((0, 0), (1, 0)))
            if texts.min() < 0 or texts.max() >= self.SIZE:
                return 0.0
            steps = np.bincount((texts[:, :-1] * self.SIZE + texts[:, 1:]).ravel(), minlength=self.SIZE**2)
            counts.append(steps.reshape(self.SIZE, -1))
            logits = self._logits[0].astype(float)
            kept = logits >= np.sort(logits)[:, -top_k, None]
            distributions.append(special.softmax(np.where(kept, logits, -np.inf), 1))
        return evidence.transition_p_value(np.concatenate(counts), np.concatenate(distributions))


class Auditor:
    """For the cells of one target, whose weights it keeps in memory."""

    def __init__(self, bench: Bench, longest_answer: float = ANSWER_TOKENS) -> None:
        self.bench, self._longest_answer = bench, longest_answer
        self._verifier_tests: dict[tuple, VerifierTest] = {}
        self._plain_answers: dict[tuple, list[list[int]]] = {}

    def length(self, cell: Cell) -> int:
        return int(min(self._longest_answer, self.bench.experiment.value(cell, "max_new_tokens")))

    def _first_turns(self, cell: Cell, seed: int | None = None, **changes: object) -> Iterator[Request]:
        changes |= {"max_new_tokens": self.length(cell), FOLLOWS: False}  # `distributions` has plain logits
        return self.bench.first_turns(cell, seed, **changes)

    def _is_bit_exact(self, cell: Cell) -> bool:
        is_ours = not isinstance(self.bench.target(cell), OwnModel)  # a user's target runs on XLA
        return is_ours and self.bench.setup(cell).backend.is_bit_exact

    def greedy(self, cell: Cell, answers: int) -> Finding:
        log.info("Comparing greedy output with plain decoding's")
        requests = list(itertools.islice(self._first_turns(cell, temperature=0), answers))
        if (key := (cell.baseline.others, answers)) not in self._plain_answers:
            self._plain_answers[key] = [each.tokens for each in self.bench.answer(cell.baseline, requests)]
        ours = [each.tokens for each in self.bench.answer(cell, requests, draft_evidence)]
        return self.compare(cell, list(zip(requests, self._plain_answers[key], ours, strict=True)))

    def compare(self, cell: Cell, answers: list[Compared]) -> Finding:
        parted = [each for each in answers if each[1] != each[2]]
        if not parted:
            tokens = sum(len(plain) for _, plain, _ in answers)
            text = f"greedy output equals plain decoding's in {len(answers)} answer(s), {tokens:,} tokens"
            return Finding(True if answers else None, text)
        rounding = -1 if self._is_bit_exact(cell) else ROUNDING[self.bench.experiment.value(cell, "dtype")]
        text, near_ties = f"greedy output differs in {len(parted)} of {len(answers)} answers", []
        for each in parted:
            margin, where = self._divergence(cell, each)
            if not margin <= rounding:
                return Finding(False, f"{text}, first {where}")
            near_ties.append(where)
        return Finding(True, f"{text}, each time at a near tie, first {near_ties[0]}")

    def _divergence(self, cell: Cell, answer: Compared) -> tuple[float, str]:
        request, plain, ours = answer
        at = next(i for i, (a, b) in enumerate(zip(plain, ours, strict=False)) if a != b)
        target, tokenizer = self.bench.runner(cell).loop.target, self.bench.target(cell).tokenizer
        if not 0 <= ours[at] < target.vocabulary:
            return np.inf, f"at token {at + 1}, where {ours[at]} is no token id"
        unfiltered = request.with_params(**evidence.UNFILTERED)
        *_, (scores, index) = evidence.distributions(self.bench.runner(cell), unfiltered, plain[: at + 1])
        margin = abs(float(np.diff(np.asarray(scores)[index == at][0, [plain[at], ours[at]]])[0]))
        wanted, got = (repr(tokenizer.decode([t]) if tokenizer else t) for t in (plain[at], ours[at]))
        return margin, f"at token {at + 1}: {got} in place of {wanted}, at a logit margin of {margin:.3g}"

    def sampled(self, cell: Cell, tokens: int, level: float, seed: int) -> list[Finding]:
        """The tests share `level` equally."""
        tests = self.p_values(cell, tokens, seed)
        return [Finding(p >= level / len(tests), f"{name} (p = {p:.2g})") for name, p in tests.items()]

    def p_values(self, cell: Cell, tokens: int, seed: int) -> dict[str, float]:
        verifier, key = self.bench.verifier(cell), (cell.verifier, cell.gamma)
        output, drafts = self._gather(cell, tokens, seed)
        name = f"{output.tokens:,.0f} sampled tokens against the target's probabilities"
        name += f", {output.impossible:.0f} of them with none at all" if output.impossible else ""
        excused = 0 if self._is_bit_exact(cell) else np.ceil(CUT_OFF_SHARE * output.tokens)
        tests = {name: 0.0 if output.impossible > excused else output.p_value()}

        log.info("Testing the verifier on table models")
        if key not in self._verifier_tests:
            self._verifier_tests[key] = VerifierTest(verifier, cell.gamma)
        name = f"{2 * VerifierTest.ROWS * VerifierTest.LENGTH:,} tokens from the verifier on table models"
        try:
            tests[name] = self._verifier_tests[key].p_value(seed)
        except Exception as error:  # its weights may fit only the real target
            cause = f"{cell.verifier} cannot run on table models ({brief(error)})"
            log.warning("%s, so that test is left out", cause)

        # Shared noise comes back after a rejection, so drafts are not fresh draws. Nor is a fixed guess.
        if not verifier.shares_noise and drafts.covariance.any():
            tests[f"{drafts.tokens:,.0f} drafts against their own `logq`"] = drafts.p_value()
        return tests

    def _gather(self, cell: Cell, tokens: int, seed: int) -> tuple[Evidence, Evidence]:
        """Evidence on the output and on the drafts. Every second answer has our filters."""
        bench, loop = self.bench, self.bench.runner(cell).loop
        own = self._first_turns(cell, seed, temperature=cell.temperature or 1.0)
        strict = self._first_turns(cell, seed, **FILTERED)
        requests = (pair[number % 2] for number, pair in enumerate(zip(own, strict, strict=True)))
        is_plain_model = isinstance(drafter := loop.drafter, ModelDrafter) and not drafter.taps
        models = [None, *([cast(ModelDrafter, drafter).model] if is_plain_model else [])]
        output, drafts, done = [], [], 0
        rows = min(cell.batch_size, max(len(bench.conversations(cell)), math.ceil(tokens / ANSWER_TOKENS)))
        while done < tokens:
            log.info("Sampled %d of %d tokens", done, tokens)
            for answered in bench.answer(cell, list(itertools.islice(requests, rows)), draft_evidence):
                answer = np.clip(answered.tokens, 0, loop.target.vocabulary - 1)
                drafts += [record.notes for record in answered.rounds]
                chunks = [
                    evidence.distributions(bench.runner(cell), answered.request, answer.tolist(), m)
                    for m in models
                ]
                for (logp, index), *others in zip(*chunks, strict=True):
                    logq = others[0][0] if others else None
                    output.append(evidence.weigh(logp, answer[index], index >= 0, logq))
                done += len(answer)
        return evidence.total(output), evidence.total(drafts)

    def of_run(self, cell: Cell, requests: Callable[[], pd.DataFrame], level: float) -> list[Finding]:
        """For a verdict: the run's own outputs if they are greedy, and otherwise the tests of sampled output.

        Only process 0 can read the `requests`.
        """
        try:
            if not cell.temperature:
                return [self.compare(cell, list(self._stored_answers(cell, requests)))]
            if keys := self.bench.experiment.logit_keys:
                return [Finding(None, f"sampled output cannot be audited with {keys[0]}")]
            return self.sampled(cell, TOKENS, level, self.bench.experiment["seed"][0])
        except OutOfMemoryError as error:
            if jax.process_count() > 1:  # the others may be waiting for this one
                raise
            return [Finding(None, f"it could not be audited: {error}")]

    def _stored_answers(self, cell: Cell, requests: Callable[[], pd.DataFrame]) -> Iterator[Compared]:
        columns = ["seed", "prompt_id", "turn", "text", "reasoning", "plain_tokens", "tokens"]
        rows = hosts.on_first(lambda: rows_of(metrics.paired(requests()), cell)[columns].to_numpy().tolist())
        conversations = {each.prompt_id: each for each in self.bench.conversations(cell)}
        for (seed, prompt_id), turns in itertools.groupby(sorted(rows), lambda row: row[:2]):
            answers: list[Json] = []
            for *_, text, reasoning, plain, ours in turns:
                yield self.bench.request(cell, seed, conversations[prompt_id], answers), plain, ours
                answers.append(as_message(text, reasoning))
                if plain != ours:  # later turns were asked different things
                    break
