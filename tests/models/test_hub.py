"""Fetching by hub id, against a stand-in for the hub on loopback."""

import codecs
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote

import huggingface_hub
import pytest

from specjax import SpecjaxError
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.checkpoints.hub import ModelFiles
from specjax.models.checkpoints.shapes import Shape
from tests import tiny

COMMIT, LATER = "a" * 40, "b" * 40


@pytest.fixture
def hub(parrot, tmp_path):
    """Serves `open/model` and `gated/model`. Gives the environment that points a command at it."""
    commits = {COMMIT: {path.name: path.read_bytes() for path in parrot.iterdir()}}
    branches = {"main": COMMIT}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status, body = self.path.split("?")[0], 200, b""
            server.asked.append(path)
            named = re.search("/(?:revision|resolve)/([^/]+)", path)
            revision = unquote(named[1]) if named else "main"
            commit = branches.get(revision, revision)
            files, headers = commits.get(commit), {"X-Repo-Commit": commit}
            trouble = server.troubles.pop(0) if server.troubles else None
            if trouble == "silence":  # until the client gives up
                self.rfile.read(1)
                return
            if trouble:
                status = trouble
                headers["X-Error-Message"] = (
                    "Invalid credentials in Authorization header" if status == 401 else "No"
                )
            elif "/open/model" not in path and "/gated/model" not in path:
                status, headers["X-Error-Code"] = 404, "RepoNotFound"
            elif files is None:
                status, headers["X-Error-Code"] = 404, "RevisionNotFound"
            elif path.startswith("/api/"):
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "open/model", "sha": commit, "siblings": siblings}).encode()
            elif "gated" in path:
                status, headers["X-Error-Code"] = 401, "GatedRepo"
            else:
                body = files[unquote(path[named.end() + 1 :])]
            self.send_response(status)
            headers |= {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest()}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.troubles, server.commits, server.branches = [], [], commits, branches
        server.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def unreachable(hub):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        return hub.environment | {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}


def generate(name, environment, prompt="Hello"):
    return tiny.run_command("generate", prompt, "--target", name, "--json", **environment)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        pytest.param("nobody/nothing", "no such model", marks=pytest.mark.exhaustive),
        ("gated/model", "hf auth login"),
        pytest.param("open/model", "could not be fetched", marks=pytest.mark.exhaustive),
    ],
)
def test_a_model_that_cannot_be_had(hub, name, message):
    done = generate(name, unreachable(hub) if name == "open/model" else hub.environment)
    *retries, last = done.stderr.splitlines()
    assert (done.returncode, done.stdout, bool(retries)) == (2, "", name == "open/model"), done.stderr
    assert message in last and name in last


@pytest.mark.exhaustive
def test_weights_are_fetched_only_for_a_good_request_and_then_serve_offline(hub):
    assert generate("open/model", hub.environment, prompt=" ").returncode == 2
    assert hub.asked and not any(path.endswith(".safetensors") for path in hub.asked)
    for environment in (hub.environment, unreachable(hub)):
        done = generate("open/model", environment)
        assert json.loads(done.stdout)["text"] == tiny.PARROT_SAYS, done.stderr


@pytest.fixture
def connect(hub, monkeypatch):
    """Points this process at the stand-in, or with False at a closed port beside it."""

    def point(online=True):
        address = (hub.environment if online else unreachable(hub))["HF_ENDPOINT"]
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_CACHE": hub.environment["HF_HUB_CACHE"], "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)

    point()
    monkeypatch.setattr("huggingface_hub.utils._http.time", mock.Mock())  # no waits between tries
    hub.commits[LATER] = hub.commits[COMMIT] | {"model.safetensors": b"later"}
    return point


def test_an_adapter_and_its_base_are_fetched_and_found_offline(hub, connect):
    files = {path.name: path.read_bytes() for path in (tiny.REFERENCE / "adapters" / "patterns").iterdir()}
    settings = json.loads(files["adapter_config.json"]) | {"base_model_name_or_path": "open/model"}
    hub.commits[LATER], hub.branches["lora"] = (
        files | {"adapter_config.json": json.dumps(settings).encode()},
        LATER,
    )
    for online in (True, False):
        connect(online)
        checkpoint = Checkpoint("open/model@lora")
        assert checkpoint.revision().startswith("sha256:") and checkpoint.tokenizer.encode("a") == [97]


def weights_of(name):
    return ModelFiles(name).weight_files()[0].parent.name


@pytest.mark.parametrize("revision", ["v2.0", "refs/pr/3", LATER])
def test_a_revision_is_fetched_recorded_and_found_offline(hub, connect, revision):
    hub.branches |= {"v2.0": LATER, "refs/pr/3": LATER}
    name = f"open/model@{revision}"
    assert Checkpoint(name).revision() == LATER and Shape(name).config == Checkpoint("open/model").config
    assert not any(path.endswith(".safetensors") for path in hub.asked)
    for online in (True, False):
        connect(online)
        assert weights_of(name) == LATER


def test_a_revision_that_cannot_be_had(connect, tmp_path):
    for name, message in {
        "open/model@v9": "no revision 'v9'",
        "open/model@": "not a revision",
        "open/model@../main": "not a revision",
        f"{tmp_path}@main": "a folder has no revisions",
    }.items():
        with pytest.raises(SpecjaxError, match=message):
            Checkpoint(name)
    assert Checkpoint(tiny.write_model(tmp_path / "model@home")).revision().startswith("sha256:")


@pytest.mark.parametrize("name", ["open/model", "open/model@main"])
def test_downloaded_weights_serve_offline_after_the_hub_moved_on(hub, connect, name):
    assert weights_of(name) == COMMIT
    hub.branches["main"] = LATER
    Shape(name)  # as `specjax plan` does
    for online, commit in ((False, COMMIT), (True, LATER), (False, LATER)):
        connect(online)
        assert weights_of(name) == commit


@pytest.mark.parametrize("other", [LATER, "other"])
def test_offline_a_branch_is_never_given_the_weights_of_another_revision(hub, connect, other):
    hub.branches["other"] = LATER
    assert weights_of(f"open/model@{other}") == LATER
    connect(False)
    with pytest.raises(SpecjaxError, match="could not be fetched"):
        weights_of("open/model")
    connect()
    Shape("open/model")  # main's config alone
    connect(False)
    with pytest.raises(SpecjaxError, match=f"is not downloaded: .*Downloaded are: open/model@{LATER}$"):
        weights_of("open/model")
    assert weights_of(f"open/model@{LATER}") == LATER


@pytest.mark.parametrize("trouble", [429, 503, "silence"])
def test_a_hub_that_fails_is_asked_again(hub, connect, monkeypatch, trouble):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.5 if trouble == "silence" else 10)
    hub.troubles += [trouble] * 2
    files = ModelFiles("open/model")
    hub.troubles.append(trouble)  # after a second silence, the library would wait a minute
    assert files.weight_files()[0].read_bytes() == hub.commits[COMMIT]["model.safetensors"]
    assert not hub.troubles


@pytest.mark.parametrize(
    ("status", "cause"),
    [(401, r"refused the token \(401\)"), (429, r"how often it is asked \(429\)"), (503, "503")],
)
def test_the_cause_is_named_at_every_step(hub, connect, caplog, status, cause):
    def failing(step):
        hub.troubles[:] = [status] * 99
        with pytest.raises(SpecjaxError, match=cause):
            step()
        hub.troubles.clear()

    failing(lambda: ModelFiles("open/model"))
    failing(ModelFiles("open/model").weight_files)
    failing(lambda: weights_of("open/model"))
    weights_of("open/model")
    caplog.clear()
    hub.troubles[:] = [status] * 2
    assert weights_of("open/model") == COMMIT and hub.troubles == [status]  # what is downloaded needs no wait
    assert re.search(f"open/model@{COMMIT}.*{cause}", caplog.text)


def test_nothing_is_asked_in_offline_mode(hub, connect, monkeypatch):
    weights_of("open/model")
    hub.asked.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert weights_of("open/model") == COMMIT and not hub.asked


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_further_chat_templates_are_fetched_and_no_other_folder(hub, connect, mark):
    name = "additional_chat_templates/tool_use.jinja"
    hub.commits[COMMIT] |= {
        name: mark + b"With tools",
        "chat_template.jinja": b"Plain",
        "onnx/config.json": b"{}",
    }
    tokenizer, chat = Checkpoint("open/model").tokenizer, [{"role": "user", "content": "Hi"}]
    assert tokenizer.apply_chat_template(chat, tools=[{"name": "add"}], tokenize=False) == "With tools"
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "Plain"
    assert not any("onnx" in path for path in hub.asked)


def test_a_draft_whose_mask_is_in_a_pickle_is_refused(hub, connect):
    hub.commits[COMMIT]["mask_embedding.pt"] = b""
    with pytest.raises(SpecjaxError, match=r"mask_embedding\.pt changes this draft"):
        weights_of("open/model")


def test_a_pickle_is_never_fetched_and_the_message_says_how_to_convert_it(hub, connect):
    hub.commits[COMMIT]["pytorch_model.bin"] = hub.commits[COMMIT].pop("model.safetensors")
    with pytest.raises(SpecjaxError, match=f"hf download open/model --revision {COMMIT} .* && python -c"):
        weights_of("open/model")
    assert not any(path.endswith(".bin") for path in hub.asked)
