"""Runs every cell of an experiment beside its baseline, and ends with the verdict and the report."""

import itertools
import logging
import math
import numbers
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from specjax.engine import hosts
from specjax.inputs.config_files import ConfigSource
from specjax.runs import parts
from specjax.runs.manifests import MANIFEST
from specjax.runs.provenance import date_of, environment, sole_writer
from specjax.study import auditing, folders, provenance, verdicts
from specjax.study.bench import Bench
from specjax.study.cells import CONFIRMATION, SELECTION, Cell, prompt_set
from specjax.study.config import Score, read_experiment
from specjax.study.prompt_sets import Conversation
from specjax.study.report import write_report
from specjax.study.runs import Run, load_run
from specjax.study.waves import Player, plan
from specjax.utils import files
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.files import Json

log = logging.getLogger(__name__)

UNASKED_LEVEL = 1e-4  # the false-alarm rate for a user's verifier, which every run audits


def run(config: ConfigSource, out: str | os.PathLike[str], **changes: object) -> Run:
    """As `specjax run`. `config` is a config file's name, a ConfigDict or None, and keywords override it.

    Of several hosts only process 0 has the folder, so the others get None.
    """
    folder = Path(out).expanduser()
    if "lookup" not in changes and hosts.on_first(lambda: _began_with_lookup(folder)):
        changes = changes | {"lookup": True}
    with hosts.failing_together():
        bench = Bench(read_experiment(config, changes))
        inputs = provenance.inputs(bench)
        _check_prompts(bench)
    hosts.require_agreement("configs, prompts or weights", inputs)
    with sole_writer(folder):
        backend = bench.setup(bench.experiment.cells[0].baseline).backend
        inputs["date"] = bench.date = date_of(folder / MANIFEST)
        prompts, checkpoints = list(_prompt_records(bench)), provenance.checkpoints(bench)
        steps = _Steps(bench, folders.RunWriter(folder, inputs, environment(backend), prompts, checkpoints))
        steps.finish()
        finished = None
        with hosts.failing_together():
            if hosts.is_first():
                try:
                    steps.score()
                finally:  # a faulty score costs only the accuracy
                    log.info("Writing the report")
                    write_report([finished := load_run(folder)], folder / folders.REPORT)
                _check_answers(finished.requests)
    return cast(Run, finished)


def _began_with_lookup(folder: Path) -> bool:
    """Up to format 3 it was always on, and no config could say so. Such a run goes on as it began."""
    return os.path.isfile(folder / MANIFEST) and "lookup" not in folders.FORMAT.read(folder)["config"]


def _prompt_records(bench: Bench) -> Iterator[Json]:
    for name, conversations in bench.prompt_sets.items():
        for each in conversations:
            answer = {} if each.answer is None else {"answer": each.answer}
            yield each.identity | answer | ({"prompt_set": name} if name else {})


def _check_prompts(bench: Bench) -> None:
    """Says at the start what the prompts will not be able to show."""
    experiment, warnings = bench.experiment, {}
    if experiment.score and not any(x.is_scored for chosen in bench.prompt_sets.values() for x in chosen):
        raise SpecjaxError("there is a score, but no prompt has an `answer` for a turn that runs; add some")
    for cell in dict.fromkeys(cell.baseline for cell in experiment.cells):
        conversations = bench.conversations(cell)
        template = getattr(bench.target(cell).tokenizer, "chat_template", None)
        if (not template or experiment.value(cell, "raw")) and any(each.turns[1:] for each in conversations):
            raise SpecjaxError("some prompts have later turns, which need a chat template; set turns to 1")
        if cell.concurrency > (fewest := min(Counter(each.split for each in conversations).values())):
            warnings["load"] = f"{fewest} prompt(s) cannot make a concurrency of {cell.concurrency}; use more"
        deciding = dict.fromkeys((each.category for each in conversations), 0)
        for each in conversations:
            deciding[each.category] += each.split == experiment.thresholds.deciding_split
        if not experiment.thresholds.can_be_met(list(deciding.values())):
            needs = f"a speed-up takes {verdicts.LEAST_PROMPTS}, and p95 takes {verdicts.LEAST_FOR_P95}"
            warnings["verdict"] = f"Too few prompts will be judged to adopt: {needs}"
    for warning in warnings.values():
        log.warning("%s", warning)


def _check_answers(requests: pd.DataFrame) -> None:
    if count := ((requests.reasoning != "") & (requests.text == "")).sum():
        cause = f"{count} of {len(requests)} requests ended in a thought, and so have an empty answer"
        log.warning("%s; if their finish_reason is 'length', raise max_new_tokens", cause)


class _Steps:
    """Every process takes these steps. What rests on the folder, process 0 decides for all."""

    def __init__(self, bench: Bench, writer: folders.RunWriter) -> None:
        self._bench, self._writer, self._experiment = bench, writer, bench.experiment
        self._chosen: list[Cell] = []
        self._audited: set[Cell] = set()
        self._findings: dict[Cell, list[verdicts.Finding]] = {}
        self._inexact: dict[str, str] = {}

    def _requests(self) -> pd.DataFrame:
        return load_run(self._writer.folder).requests

    def _has_ended(self) -> bool:
        return hosts.on_first((self._writer.folder / folders.VERDICT).exists)

    def finish(self) -> None:
        """A target is measured, confirmed and audited before the next one is loaded."""
        bench, groups = self._bench, self._experiment.by_target()
        player = Player(bench, self._writer)
        selection = [plan(bench, cells, SELECTION) for cells in groups]
        # Which cells will be confirmed is not known yet, but how many is.
        one_each = [list({cell.baseline: cell for cell in cells}.values()) for cells in groups]
        stand_ins = [plan(bench, cells, CONFIRMATION) for cells in one_each]
        for index, cells in enumerate(groups):
            later = list(itertools.chain(*selection[index + 1 :], *stand_ins[index + 1 :]))
            player.play(selection[index], stand_ins[index] + later)
            chosen = [cell for cell in map(Cell.of, hosts.on_first(self._select)) if cell in cells]
            player.play(plan(bench, chosen, CONFIRMATION), later)
            self._chosen += chosen
            if not self._has_ended():
                self._audit(cells)
        if self._has_ended():
            log.warning("This run had already ended; to measure again, choose another --out")
        else:
            for cells in groups:  # those that were passed over while an outdated verdict was there
                self._audit(cells)
            hosts.on_first(self._judge)

    def _select(self) -> list[Json]:
        return [cell.columns for cell in verdicts.select(self._requests(), self._experiment.thresholds)]

    def _audit(self, cells: list[Cell]) -> None:
        cells = [cell for cell in cells if cell not in self._audited]
        self._audited.update(cells)
        level = auditing.LEVEL / len({cell.baseline for cell in self._experiment.cells})
        for cell in self._chosen if self._experiment.thresholds.exact else ():
            if cell in cells:
                self._findings[cell] = auditing.Auditor(self._bench).of_run(cell, self._requests, level)
        # A user's verifier is audited unasked: in all its greedy cells, and in one that samples.
        own = list(filter(self._bench.has_own_verifier, cells))
        sampled = {cell.verifier: cell for cell in sorted(own) if cell.temperature}
        for cell in [*(cell for cell in own if not cell.temperature), *sampled.values()]:
            if cell.verifier not in self._inexact:
                findings = auditing.Auditor(self._bench).of_run(cell, self._requests, UNASKED_LEVEL)
                if faults := [each.text for each in findings if each.passed is False]:
                    self._inexact[cell.verifier] = faults[0]

    def _judge(self) -> None:
        verdict = verdicts.judge(self._requests(), self._experiment.thresholds, self._chosen, self._findings)
        files.write_json(self._writer.folder / folders.VERDICT, verdict | {"inexact": self._inexact})

    def score(self) -> None:
        """Each last turn that has an answer. It comes after all decoding, so a mended score costs none."""
        if not (score := self._experiment.score):
            return
        known = {(name, x.prompt_id): x for name, chosen in self._bench.prompt_sets.items() for x in chosen}
        answered, rows = self._requests().query("error.isna()"), []
        for row in answered[[*self._writer.key, "text"]].to_dict("records"):
            each, text = known[prompt_set(row), row["prompt_id"]], row.pop("text")
            if each.is_scored and row["turn"] == len(each.turns):
                rows.append(row | {"score": _checked_score(score, text, each)})
        self._writer.set_scores(parts.with_revision(score), rows)


def _checked_score(score: Score, text: str, each: Conversation) -> float:
    where = f"the score {parts.name_of(score)}, on prompt {each.prompt_id} and the text {text!r:.60},"
    remedy = "mend it, in a file that defines no other part, and the same command scores the stored texts"
    try:
        value = score(text, each.answer)
    except Exception as error:  # users' code can raise anything
        raise SpecjaxError(f"{where} raised {type(error).__name__}: {brief(error)}; {remedy}") from None
    if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
        raise SpecjaxError(f"{where} gave {value!r:.60}, which is no finite number; {remedy}")
    return float(value)
