"""Fair comparisons: a draft's own figures, the papers' suites and protocols, and the main table."""

import functools
import hashlib
import http.server
import json
import math
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import specjax
from specjax import study
from specjax.cli.main import main
from specjax.study import metrics, papers, plots, runner, tables
from specjax.study.cells import CELL
from specjax.study.config import read_experiment
from specjax.study.prompt_sets import choose_conversations
from specjax.study.simulation import TableModel
from tests.distilling import write_lines
from tests.frames import STORED

ROOT = Path(__file__).parents[2]
RESULTS, SAMPLE = ROOT / "experiments" / "results", STORED.with_name("run-v4")
THEIRS = json.loads(STORED.with_name("tau.json").read_text())  # from tests/record_tau.py
HOSTILE = r"[*] 100% a_b & {c} #1 $x^2$ ~ \input{none} | <i> " + '"\n\x1b'


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr(runner, "write_report", lambda runs, path: None)


def bigram(logits):
    return TableModel(np.tile(np.float32(logits), (len(logits), 1, 1)))


def run_tables(folder, prompts=THEIRS["prompts"], **keys):
    folder.mkdir(exist_ok=True)
    keys = {"target": bigram(THEIRS["target"]), "draft": specjax.ModelDrafter(bigram(THEIRS["draft"]))} | keys
    path = write_lines(folder / "p.jsonl", [{"prompt": prompt} for prompt in prompts])
    return study.run(None, folder / "run", prompts=path, mesh={}, **keys)


def test_tau_is_that_of_deepspecs_own_code(tmp_path):
    keys = {"gamma": THEIRS["gamma"], "verifier": "token", "eos_token_ids": [THEIRS["end"]]}
    run = run_tables(tmp_path, protocol="deepspec", max_new_tokens=THEIRS["limit"] + 1, **keys)
    ours, theirs = run.requests.query("gamma != 0").sort_values("prompt_id"), THEIRS["deepspec"]
    assert set(ours.finish_reason) == {"eos", "length"} and run.summary().same_tokens.iloc[1] == 1
    assert ours.tau_rounds.tolist() == list(map(len, theirs["rounds"]))
    assert ours.tau_tokens.tolist() == list(map(sum, theirs["rounds"]))
    assert run.table()["Mean"].tau.item() == theirs["acceptance_length"] != run.summary().tokens_per_round[1]


def test_tau_is_that_of_eagles_own_code_up_to_the_end_token(tmp_path):
    keys = {"gamma": specjax.Tree(*THEIRS["tree"]), "eos_token_ids": [THEIRS["end"]]}
    run = run_tables(tmp_path, protocol="eagle", max_new_tokens=THEIRS["limit"] + 2, **keys)
    ours, terms = run.requests.query("gamma != 0").sort_values("prompt_id"), []
    for each in THEIRS["eagle"]:
        # Its loop sees an end token that the target drew only once it has been the root of another round.
        is_late = each["answer"][each["new_tokens"] - each["rounds"][-1]] == THEIRS["end"]
        terms.append([each["new_tokens"] - is_late * each["rounds"][-1], each["idx"] + 1 - is_late])
    assert ours[["tau_tokens", "tau_rounds"]].to_numpy().tolist() == terms
    assert set(ours.finish_reason) == {"eos", "length"} and run.summary().same_tokens.iloc[1] == 1
    assert run.table()["Mean"].speedup.item() == run.summary().spec_bench_speedup[1]


def copying(folder, **keys):
    """The target counts up, as its prompt has done before."""
    draft = specjax.ModelDrafter(bigram(np.random.default_rng(0).normal(size=(128, 128))))
    target = bigram(9 * np.roll(np.eye(128), 1, 1))
    prompts = [[*range(first, first + 60), first] for first in (0, 64)]
    return run_tables(folder, prompts, target=target, draft=draft, max_new_tokens=48, **keys)


def test_a_draft_of_random_weights_gains_nothing_on_a_copying_task(tmp_path, cheap_drafts):
    own = copying(tmp_path, gamma=["auto", "tree:4:2:4"])
    summary = own.summary().query("gamma != 0")
    assert (summary.tokens_per_round < 1.1).all() and not (summary.tau >= 1.1).any()
    assert "with lookup" not in tables.overview([own])


@pytest.mark.exhaustive
@pytest.mark.parametrize("gamma", ["auto", "tree:4:2:4"])
def test_with_lookup_it_does_and_says_so(tmp_path, gamma, cheap_drafts):
    helped = copying(tmp_path, gamma=gamma, lookup=True).table()
    assert helped["Mean"].tau.item() > 1.5 and helped.index.item().endswith(", with lookup")


@pytest.mark.exhaustive
def test_a_run_of_format_3_resumes_with_lookup_and_says_so(tmp_path, cheap_drafts):
    helped = copying(tmp_path, gamma="auto", lookup=True).table()  # that format had no fixed trees
    folder = tmp_path / "run"  # as format 3 would have it, half done
    manifest = json.loads((folder / "manifest.json").read_text()) | {"format_version": 3}
    del manifest["config"]["lookup"], manifest["config"]["protocol"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    rows = map(json.loads, (folder / "results.jsonl").read_text().splitlines()[:2])
    write_lines(folder / "results.jsonl", [{k: x for k, x in row.items() if "tau_" not in k} for row in rows])
    assert copying(tmp_path, gamma="auto").table()["Mean"].tau.equals(helped["Mean"].tau)
    assert "with lookup" in study.share(folder, tmp_path / "shared").table("markdown")
    with pytest.raises(specjax.SpecjaxError, match="lookup = True, not False"):
        copying(tmp_path, gamma="auto", lookup=False)


@pytest.mark.exhaustive
def test_history_drafts_from_its_own_cells_answers_alone_and_after_a_kill_too(tmp_path):
    keys = {"draft": "history", "gamma": (3, 4), "seed": (0, 1), "max_new_tokens": 12}
    run = run_tables(tmp_path, [[1, 15]], **keys)
    taus = run.summary("seed").query("gamma != 0").set_index(["seed", "gamma"]).tau
    assert taus[0].tolist() == [1, 1] and taus[1].tolist() == [4, 4]
    results = run.folder / "results.jsonl"
    results.write_text("".join(results.read_text().splitlines(keepends=True)[:3]))
    assert run_tables(tmp_path, [[1, 15]], **keys).summary("seed").tau.equals(run.summary("seed").tau)


def test_tau_leaves_out_plain_rounds_in_a_run_from_before_it_too():
    run = specjax.load_run(STORED.with_name("run-v1-auto"))
    row = run.summary().query("gamma == -1").sort_values("plain_share").iloc[-1]
    rounds = run.rounds[(run.rounds[CELL] == row[CELL]).all(axis=1)]
    assert row.tau == pytest.approx(rounds[rounds.width > 0].tokens.mean()) and row.tau > row.tokens_per_round
    assert row.tau_low < row.tau < row.tau_high and row.plain_share == (rounds.width == 0).mean() > 0
    assert "Plain rounds" in run.table("markdown") and "with lookup" in run.table("latex")


def coverage(interval_of):
    """Prompts differ in their acceptance, whose mean is a half."""
    random, held = np.random.default_rng(0), 0
    for _ in range(60):
        accepted = (random.random((12, 40)) < random.beta(2, 2, (12, 1))).ravel().astype(int)
        rounds = pd.DataFrame(
            {"gamma": 1, "proposed": 1, "accepted": accepted, "prompt_id": np.arange(480) // 40}
        )
        (row,) = interval_of(rounds).itertuples()
        held += row.conditional_low < 0.5 < row.conditional_high
    return held / 60


def test_acceptance_has_intervals_that_hold_where_those_over_rounds_do_not():
    assert coverage(lambda rounds: metrics.acceptance(rounds, ["gamma"])) > 0.88
    assert coverage(lambda x: metrics.acceptance(x.assign(prompt_id=x.index % 40), ["gamma"])) < 0.75


def test_the_table_has_each_method_and_benchmark_with_a_mean_and_the_published_figures(monkeypatch):
    run = specjax.load_run(SAMPLE)
    assert "[" not in run.table("markdown")  # three prompts give no interval that holds 95% of the time
    assert "rough intervals" in plots.tau(run).axes[0].get_xlabel()
    monkeypatch.setattr(papers, "LEAST_PROMPTS", 3)
    table, summary = run.table(), run.summary("category").query("gamma != 0")
    assert table.columns.unique("benchmark").tolist() == ["sums", "poems", "Mean"]
    assert table.index.tolist() == ["lookup, T 0", "small, T 0", "lookup, T 1", "small, T 1"]
    own, row = summary.query("draft == 'small' and temperature == 1"), table.loc["small, T 1"]
    assert row["poems"].speedup_low == own.set_index("category").speedup_low["poems"]
    assert row["Mean"].tau == pytest.approx(own.tau.mean())
    assert row["Mean"].tau_high == pytest.approx(own.tau.mean() + math.hypot(*(own.tau_high - own.tau)) / 2)
    assert table["Mean"].published.dropna().to_dict() == {"small, T 1": 2.5}
    assert "Published: made up" in run.table("markdown") and "$3.00$ & $2.00$ & $2.50$" in run.table("latex")
    with pytest.raises(specjax.SpecjaxError, match="latex"):
        run.table("tex")


@pytest.fixture
def hostile(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "run")
    for path in folder.glob("*.json*"):
        path.write_text(path.read_text().replace('"small"', json.dumps(HOSTILE)).replace('"sums"', '"Mean"'))
        path.write_text(path.read_text().replace('"poems"', json.dumps(HOSTILE)))
    return specjax.load_run(folder)


@settings(max_examples=20)
@given(st.text())
def test_no_text_can_add_a_cell_or_a_line(text):
    columns = pd.MultiIndex.from_product([[text], papers.FIGURES], names=["benchmark", "figure"])
    frame = pd.DataFrame(1.0, [text], columns)
    for write, separator, count in ((papers._markdown, "|", 4 * 6), (papers._latex, "&", 2 * 5)):
        assert write(frame, []).replace(f"\\{separator}", "").count(separator) == count
        assert len(write(frame, [text]).splitlines()) == len(write(frame.set_axis(["a"]), ["a"]).splitlines())


@pytest.mark.exhaustive
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX")
def test_an_export_compiles_under_latex_with_users_text_as_text(hostile, tmp_path):
    assert main(["report", str(hostile.folder), "--export", str(tmp_path)]) == 0
    assert (tmp_path / "tau.svg").read_text().count("<svg") == 1
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    body = r"\noindent\input{table}\par\noindent\includegraphics[width=\linewidth]{tau}\end{document}"
    (tmp_path / "paper.tex").write_text(preamble + body)
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, check=True, capture_output=True)
    text = subprocess.check_output(["pdftotext", "paper.pdf", "-"], cwd=tmp_path, text=True)
    assert "Mean of all" in text and "100%" in text and "input{none}" in text
    assert "Overfull \\hbox" not in (tmp_path / "paper.log").read_text(errors="replace")


def drawn(figure):
    return [[line.get_gid() for line in ax.lines if line.get_gid()] for ax in figure.axes]


def test_a_figure_facets_and_filters_and_drops_no_series():
    runs = [specjax.load_run(RESULTS / name) for name in ("gamma_by_temperature", "verifiers", "spec_bench")]
    cells, figure = sum(len(run.summary().query("gamma != 0")) for run in runs), plots.tau(*runs)
    assert sum(map(len, drawn(figure))) == cells > 10 and len(figure.legends[0].get_texts()) <= 10
    assert drawn(plots.tau(runs[0], by="temperature", gamma=(2, 4))) == [["gamma 2", "gamma 4"]] * 2
    (ax,) = plots.categories(runs[2], temperature=0, category="qa").axes
    assert [label.get_text() for label in ax.get_yticklabels()] == ["qa"]
    for keys, message in (({"gamma": 99}, "no cell has gamma 99"), ({"by": "temp"}, "by is 'temp'")):
        with pytest.raises(specjax.SpecjaxError, match=message):
            plots.tau(runs[0], **keys)
    with pytest.raises(specjax.SpecjaxError, match="leave out `category`"):
        plots.speedups(runs[2], category="qa")


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A suite's keys, with its files on a server on loopback, and the paths that were asked for."""
    content = write_lines(
        tmp_path / "a.jsonl", [{"turns": [f"Question {i}"]} for i in range(40)]
    ).read_bytes()
    blob, asked = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest(), []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            asked.append(self.path)

    monkeypatch.setenv("SPECJAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        benchmarks = [{"name": "a", "path": "a.jsonl", "blob": blob, "sample": 6}]
        benchmarks += [{"name": "absent", "path": "b.jsonl", "blob": "0" * 40}]
        source = f"http://127.0.0.1:{server.server_port}"
        yield {"suite.source": source, "suite.benchmarks": benchmarks, "categories": "a"}, asked
        server.shutdown()


def questions(keys):
    experiment = read_experiment(ROOT / "configs/deepspec.py", keys)
    return [each.turns[0] for each in choose_conversations(experiment, experiment.cells[0])]


def test_a_suite_is_fetched_once_and_gives_deepspecs_own_sample_as_a_clone_does(served, tmp_path):
    keys, asked = served
    assert questions(keys) == questions(keys) == THEIRS["deepspec"]["six_of_forty"] and asked == ["/a.jsonl"]
    (cached,) = (tmp_path / "cache" / "prompts").iterdir()
    cached.write_text("damaged")
    assert questions(keys) == THEIRS["deepspec"]["six_of_forty"] and len(asked) == 2
    (tmp_path / "a.jsonl").write_bytes(cached.read_bytes().replace(b"\n", b"\r\n"))
    cloned = keys | {"suite.source": tmp_path}
    assert questions(cloned) == THEIRS["deepspec"]["six_of_forty"] and len(asked) == 2
    assert read_experiment(None, cloned).resolved == read_experiment(None, keys).resolved


@pytest.mark.parametrize(("name", "is_named"), [("eagle", False), ("deepspec", True)])
def test_a_suite_warns_only_of_fields_that_it_does_not_know(name, is_named, tmp_path, caplog):
    row = {"question_id": 1, "turns": ["Hi"], "reference": ["Hello"]}
    content = write_lines(tmp_path / "a.jsonl", [row]).read_bytes()
    blob = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    keys = {"suite.source": tmp_path, "suite.benchmarks": [{"name": "a", "path": "a.jsonl", "blob": blob}]}
    experiment = read_experiment(ROOT / f"configs/{name}.py", keys)
    assert len(choose_conversations(experiment, experiment.cells[0])) == 1
    assert ("left out the field(s) 'question_id', 'reference'" in caplog.text) == is_named
    assert questions(keys | {"column": "{question_id}. {turns}"}) == ["1. Hi"]


@pytest.mark.parametrize("is_cloned", [False, True])
def test_a_file_that_has_changed_or_is_missing_is_refused(served, tmp_path, is_cloned):
    keys = served[0] | ({"suite.source": tmp_path} if is_cloned else {})
    (tmp_path / "a.jsonl").write_text('{"turns": ["Another"]}\n')
    for name, message in (("a", "not the file that"), ("absent", "cannot be read"), ("absnt", "'absent'")):
        with pytest.raises(specjax.SpecjaxError, match=message):
            questions(keys | {"categories": name})
    assert not list(tmp_path.glob("cache/prompts/*"))


def test_a_replay_finds_where_each_draft_is_wrong_on_the_same_answers(tmp_path):
    """The target counts up, and is unsure after 4. One draft is wrong there, and the other after 9."""
    logits = 20 * np.roll(np.eye(16), 1, 1)
    logits[4] /= 20
    drafts = {f"after {x}": logits * np.where(np.arange(16) == x, -1, 1)[:, None] for x in (4, 9)}
    keys = {"draft": {name: specjax.ModelDrafter(bigram(x)) for name, x in drafts.items()}, "mesh": {}}
    keys |= {"prompts": write_lines(tmp_path / "p.jsonl", [{"prompt": [0]}, {"prompt": [2]}])}
    found = study.replay(target=bigram(logits), gamma=6, max_new_tokens=12, **keys)
    misses = found.tokens[found.tokens.missed]
    assert misses[["cell", "token", "place", "depth"]].to_numpy().tolist() == [
        ["after 4", 5, 5, 5],
        ["after 4", 5, 3, 3],
        ["after 9", 10, 10, 3],
        ["after 9", 10, 8, 1],
    ]
    unsure = math.log(15 + math.e) - math.e / (15 + math.e)
    assert misses.entropy.tolist() == pytest.approx([unsure, unsure, 0, 0], abs=1e-4)
    assert found.losses("entropy").share.tolist() == [0, 1, 1, 0]
    assert drawn(found.plot()) == [list(drafts)] * 4


@pytest.mark.exhaustive
def test_a_sampled_replay_gives_a_chain_and_a_tree_the_same_tokens():
    keys = {"target": "toy:target", "draft": "toy:draft", "gamma": (3, "tree:3:2:5"), "temperature": 1.0}
    tokens = study.replay(
        **keys, per_category=1, categories=["math", "code"], max_new_tokens=24, mesh={}
    ).tokens
    by_place = tokens.groupby(["prompt_id", "place"])
    assert by_place.token.nunique().max() == 1 and (by_place.size() == 2).sum() > 24
    assert (tokens.missed == (tokens.guess != tokens.text)).all() and tokens.depth.max() == 3
    assert set(tokens.kind[tokens.text == " "]) <= {"white space"} and "rest of a word" in set(tokens.kind)
