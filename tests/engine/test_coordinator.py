"""Where process 0 listens. Only loopback addresses are ever bound."""

import socket
import subprocess
import sys

import jax
import pytest

from specjax import SpecjaxError
from specjax.engine import hosts


@pytest.mark.parametrize(
    ("coordinator", "variable", "bound"),
    [
        ("10.0.0.5:99", "", "10.0.0.5:99"),
        ("host0:99", "", "host0:99"),
        ("host0:99", "10.0.0.5:9", "10.0.0.5:9"),
    ],
)
def test_jax_is_told_the_one_address(coordinator, variable, bound, monkeypatch):
    told = {}
    monkeypatch.setenv(hosts.BIND_VARIABLE, variable)
    monkeypatch.setattr(hosts, "_require_free", lambda address: told.update(probed=address))
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: told.update(options))
    hosts.join(coordinator, 2, 0, False)
    assert told["coordinator_bind_address"] == told["probed"] == bound


def test_an_address_that_cannot_be_had_is_refused():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(SpecjaxError, match="cannot listen on"),
    ):
        hosts._require_free(f"127.0.0.1:{taken.getsockname()[1]}")


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="it needs a second loopback address")
def test_the_port_stays_free_on_another_address():
    program = """
import socket
from specjax.engine import hosts
with socket.create_server(("127.0.0.2", 0)) as free:
    port = free.getsockname()[1]
hosts.join(f"127.0.0.2:{port}", 1, 0, False)
socket.create_connection(("127.0.0.2", port)).close()
socket.create_server(("127.0.0.3", port)).close()
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0
