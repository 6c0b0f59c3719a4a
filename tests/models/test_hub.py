"""Fetching by hub id, against a stand-in for the hub on loopback."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests import tiny

COMMIT = "a" * 40


@pytest.fixture
def hub(parrot, tmp_path):
    """Serves `open/model` and `gated/model`. Gives the environment that points a command at it."""
    files = {path.name: path.read_bytes() for path in parrot.iterdir()}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, headers, status, body = self.path.split("?")[0], {"X-Repo-Commit": COMMIT}, 200, b""
            server.asked.append(path)
            if "/open/model" not in path and "/gated/model" not in path:
                status, headers["X-Error-Code"] = 404, "RepoNotFound"
            elif "/tree/" in path:
                listed = [
                    {"type": "file", "path": n, "size": len(b), "oid": COMMIT} for n, b in files.items()
                ]
                body = json.dumps(listed).encode()
            elif path.startswith("/api/"):
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "open/model", "sha": COMMIT, "siblings": siblings}).encode()
            elif "gated" in path:
                status, headers["X-Error-Code"] = 401, "GatedRepo"
            else:
                body = files[path.rsplit("/", 1)[1]]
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
        server.asked = []
        server.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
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
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    assert message in done.stderr and name in done.stderr


def test_weights_are_fetched_only_for_a_good_request_and_then_serve_offline(hub):
    assert generate("open/model", hub.environment, prompt=" ").returncode == 2
    assert hub.asked and not any(path.endswith(".safetensors") for path in hub.asked)
    for environment in (hub.environment, unreachable(hub)):
        done = generate("open/model", environment)
        assert json.loads(done.stdout)["text"] == tiny.PARROT_SAYS, done.stderr
