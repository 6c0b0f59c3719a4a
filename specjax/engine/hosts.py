"""Several processes that run one program together, through `jax.distributed`."""

import hashlib
import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax._src.distributed import global_state  # JAX has no public barrier with a time-out
from jax.experimental import multihost_utils
from numpy.typing import ArrayLike

from specjax.utils.errors import SpecjaxError, brief

JOIN_SECONDS = 120
HEARTBEAT_SECONDS = 30  # a process that is silent for this long is taken for dead, and the others exit
PATIENCE_SECONDS = 24 * 3600  # for a process that is alive, but still downloading or compiling
_barriers = itertools.count()


def check_address(coordinator: str | None, processes: int | None, process: int | None, detect: bool) -> None:
    if not detect and None in (coordinator, processes, process):
        raise SpecjaxError("give all of --coordinator, --num-processes and --process-id, or --distributed")
    if coordinator is not None and not re.fullmatch(r"\S+:\d{1,5}", coordinator):
        raise SpecjaxError(f"the coordinator is {coordinator!r}; give process 0's address as HOST:PORT")
    if processes is not None and not 0 <= (process or 0) < processes:
        raise SpecjaxError(f"there is no process {process} among {processes}; count them from 0")


def join(coordinator: str | None, processes: int | None, process: int | None, detect: bool) -> None:
    """With `detect`, JAX fills in what is missing from the cluster's environment."""
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    # JAX listens on every interface unless it is told otherwise.
    is_local = (coordinator or "").startswith(("127.", "localhost:", "[::1]:"))
    joining = ThreadPoolExecutor(1).submit(
        jax.distributed.initialize,
        coordinator,
        processes,
        process,
        cluster_detection_method=None if detect else "deactivate",
        initialization_timeout=2 * JOIN_SECONDS,  # its own time-out aborts the process, so ours comes first
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        coordinator_bind_address=coordinator if is_local else None,
    )
    try:
        joining.result(JOIN_SECONDS)
    except (ValueError, RuntimeError, TimeoutError) as error:
        remedy = "start them all, and check --coordinator, --num-processes and --process-id"
        raise SpecjaxError(f"the other processes were not found ({brief(error)}); {remedy}") from None


def wait_for_all() -> None:
    """After work that takes each host its own time. A collective would give up on a latecomer."""
    if jax.process_count() > 1 and (client := global_state.client) is not None:
        client.wait_at_barrier(f"specjax-{next(_barriers)}", 1000 * PATIENCE_SECONDS)


def from_first(value: ArrayLike) -> np.ndarray:
    """Process 0's, on every process."""
    wait_for_all()
    return np.asarray(multihost_utils.broadcast_one_to_all(value) if jax.process_count() > 1 else value)


def require_agreement(what: str, *values: object) -> None:
    """Processes that went on with different inputs would hang, or mix their texts."""
    if jax.process_count() > 1:
        digest = np.frombuffer(hashlib.sha256(repr(values).encode()).digest(), np.uint32)
        wait_for_all()
        if (multihost_utils.process_allgather(digest) != digest).any():
            raise SpecjaxError(f"the processes were given different {what}; give every one the same")
