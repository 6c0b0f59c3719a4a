import json
import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from specjax.cli.main import main
from tests import tiny
from tests.frames import STORED

MARKUP = "</pre></td><script>document.body.remove()</script><b id=injected>$x^$ &amp; \x1b[2J"
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def change_rows(path, **changes):
    rows = [json.loads(line) | changes for line in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def page(tmp_path, capsys):
    """Two runs side by side. One has markup in its prompts, answers and categories."""
    run = shutil.copytree(STORED, tmp_path / "<i>run")
    answer = {"text": f"A{MARKUP}", "piece_lengths": [1, len(MARKUP)], "piece_origins": "ra"}
    change_rows(run / "results.jsonl", category=f"C{MARKUP}", **answer)
    change_rows(run / "prompts.jsonl", turns=[f"P{MARKUP}"] * 2)
    assert main(["report", str(run), str(STORED), "--out", str(tmp_path / "both.html")]) == 0
    printed = capsys.readouterr().out
    assert "2 request(s) failed. The first: prompt 3" in printed
    assert "\x1b" not in printed and "<i>run" in printed and STORED.name in printed
    return tmp_path / "both.html"


def require_only_text(html):
    page = Page(html)
    assert all(kind + MARKUP.replace("\x1b", "\\x1b") in page.text for kind in "APC") and "\x1b" not in html
    assert not [tag for tag, attributes in page.tags if tag in ("script", "i") or "id" in attributes]
    links = [each[key] for _, each in page.tags for key in ("src", "href") if key in each]
    assert len(links) == 5 and all(link.startswith("data:image/png") for link in links)
    assert ("span", {"class": "resampled"}) in page.tags


def test_markup_stays_text_and_nothing_is_fetched(page):
    require_only_text(page.read_text())


@pytest.mark.exhaustive
@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome")
def test_markup_stays_text_in_a_browser(page, tmp_path):
    quiet = "gpu quic background-networking component-update sync"
    flags = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet.split())]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [BROWSER, *flags, "--dump-dom", page.as_uri()]
    require_only_text(subprocess.check_output(command, text=True, timeout=120))


@pytest.mark.parametrize("kept", [0, 1])
def test_a_run_that_has_only_begun_has_a_report(kept, tmp_path, capsys):
    run = shutil.copytree(STORED, tmp_path / "run")
    (run / "verdict.json").unlink()
    lines = (run / "results.jsonl").read_text().splitlines(keepends=True)
    (run / "results.jsonl").write_text("".join(lines[:kept]))
    assert main(["report", str(run)]) == 0
    assert "has not ended" in capsys.readouterr().out and "has not ended" in (run / "report.html").read_text()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_the_report_is_written_though_the_tables_cannot_be(tmp_path, monkeypatch, capsys):
    run = shutil.copytree(STORED, tmp_path / "run")
    monkeypatch.setattr("specjax.study.report._images", lambda runs: {})
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(["report", str(run)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "standard output cannot be written" in line and (run / "report.html").exists()


@pytest.mark.exhaustive
def test_and_though_their_reader_has_gone(tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    with subprocess.Popen(tiny.command("report", run), stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 141 and (run / "report.html").exists()
