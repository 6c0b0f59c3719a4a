"""Several processes that run one program together, through `jax.distributed`."""

import contextlib
import hashlib
import itertools
import json
import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np
from jax._src.distributed import global_state  # JAX has no public barrier with a time-out
from jax.experimental import multihost_utils
from jax.sharding import Sharding
from numpy.typing import ArrayLike

from specjax.core.protocols import PyTree
from specjax.utils import termination
from specjax.utils.errors import SpecjaxError, explained

JOIN_SECONDS = 120
HEARTBEAT_SECONDS = 30  # a process that is silent for this long is taken for dead, and the others exit
PATIENCE_SECONDS = 24 * 3600  # for a process that is alive, but still downloading or compiling
PARTING_SECONDS = 1  # process 0 holds the coordinator, whose loss would abort the others in mid-sentence
BIND_VARIABLE = "JAX_COORDINATOR_BIND_ADDRESS"
_barriers, _exchanges = itertools.count(), itertools.count()
T = TypeVar("T")


def check_address(coordinator: str | None, processes: int | None, process: int | None, detect: bool) -> None:
    if not detect and None in (coordinator, processes, process):
        raise SpecjaxError("give all of --coordinator, --num-processes and --process-id, or --distributed")
    if coordinator is not None and not re.fullmatch(r"\S+:\d{1,5}", coordinator):
        raise SpecjaxError(f"the coordinator is {coordinator!r}; give process 0's address as HOST:PORT")
    if processes is not None and not 0 <= (process or 0) < processes:
        raise SpecjaxError(f"there is no process {process} among {processes}; count them from 0")


def _require_free(address: str) -> None:
    """JAX crashes if it cannot listen."""
    host, _, port = address.rpartition(":")
    options = f"--coordinator or, if the others reach it by another, in {BIND_VARIABLE}"
    remedy = f"give a free port and an address of its own, in {options}"
    with explained(f"process 0 cannot listen on {address!r}", remedy, OSError, UnicodeError):
        family, kind, *_, where = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(where)


def join(coordinator: str | None, processes: int | None, process: int | None, detect: bool) -> None:
    """With `detect`, JAX fills in what is missing from the cluster's environment."""
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    # JAX listens on every interface unless it is told otherwise.
    listening = os.environ.get(BIND_VARIABLE) or coordinator
    if listening and process == 0:
        _require_free(listening)
    joining = ThreadPoolExecutor(1).submit(
        jax.distributed.initialize,
        coordinator,
        processes,
        process,
        cluster_detection_method=None if detect else "deactivate",
        initialization_timeout=2 * JOIN_SECONDS,  # its own time-out aborts the process, so ours comes first
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        coordinator_bind_address=listening,
    )
    remedy = (
        "start them all, and check --coordinator, --num-processes and --process-id. "
        "Process 0 listens only on the address that it finds for --coordinator, so prefer an IP address"
    )
    with explained("the other processes were not found", remedy, ValueError, RuntimeError, TimeoutError):
        joining.result(JOIN_SECONDS)


def wait_for_all() -> None:
    """After work that takes each host its own time. A collective would give up on a latecomer."""
    if jax.process_count() > 1 and (client := global_state.client) is not None:
        client.wait_at_barrier(f"specjax-{next(_barriers)}", 1000 * PATIENCE_SECONDS)


def from_first(value: ArrayLike) -> np.ndarray:
    """Process 0's, on every process."""
    wait_for_all()
    return np.asarray(multihost_utils.broadcast_one_to_all(value) if jax.process_count() > 1 else value)


def is_first() -> bool:
    return jax.process_index() == 0


def exchange(value: T) -> list[T]:
    """Every process's value, in order, as JSON carries it. It waits for them all, and uses no device."""
    if jax.process_count() == 1 or (client := global_state.client) is None:
        return [value]
    number, process = next(_exchanges), jax.process_index()
    client.key_value_set(f"specjax/{number}/{process:09}", json.dumps(value))
    wait_for_all()
    if number:  # by now all have read the one before
        client.key_value_delete(f"specjax/{number - 1}/{process:09}")
    return [json.loads(text) for _, text in sorted(client.key_value_dir_get(f"specjax/{number}/"))]


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """A SpecjaxError inside, on any process, is raised on all. The code inside must wait for no other."""
    own = None
    try:
        yield
    except SpecjaxError as error:
        own = error
    for process, message in enumerate(exchange(own and str(own))):
        if message is not None:
            if jax.process_count() > 1 and is_first():
                time.sleep(PARTING_SECONDS)
            raise own or SpecjaxError(f"{message} (on process {process})")


def on_first(work: Callable[[], T]) -> T:
    """Process 0 does the work. Every process gets its result, as JSON carries it, or its SpecjaxError."""
    with failing_together():
        result = work() if is_first() else None
    return exchange(result)[0]  # type: ignore[return-value]


def anywhere(condition: bool) -> bool:
    """For a decision that rests on a clock or a signal."""
    return any(exchange(bool(condition)))


def stop_if_terminated() -> None:
    """Where no work is unsaved: a deferred SIGTERM on any process ends them all."""
    if anywhere(termination.requested.is_set()):
        raise termination.Terminated


def require_agreement(what: str, *values: object) -> None:
    """Processes that went on with different inputs would hang, or mix their texts."""
    if jax.process_count() > 1 and len({*exchange(hashlib.sha256(repr(values).encode()).hexdigest())}) > 1:
        with failing_together():
            raise SpecjaxError(f"the processes were given different {what}; give every one the same")


def to_host(array: jax.Array) -> np.ndarray:
    """A whole copy on every process, whichever hold its shards."""
    is_here = array.is_fully_addressable or array.is_fully_replicated
    return np.array(array if is_here else multihost_utils.process_allgather(array, tiled=True))


def to_devices(arrays: PyTree, sharding: Sharding) -> PyTree:
    """Each process places its own shards. `jax.device_put` would send them all round, to compare them."""
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), arrays)
