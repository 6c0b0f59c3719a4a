"""Several processes that run one program together, through `jax.distributed`."""

import hashlib
import re

import jax
import numpy as np
from jax.experimental import multihost_utils

from specjax.errors import SpecjaxError, brief

JOIN_SECONDS = 120
HEARTBEAT_SECONDS = 30  # a process that is silent for this long is taken for dead, and the others exit


def join(coordinator: str | None, processes: int | None, process: int | None, detect: bool) -> None:
    """With `detect`, JAX fills in what is missing from the cluster's environment."""
    if not detect and None in (coordinator, processes, process):
        raise SpecjaxError("give all of --coordinator, --num-processes and --process-id, or --distributed")
    if coordinator is not None and not re.fullmatch(r"\S+:\d{1,5}", coordinator):
        raise SpecjaxError(f"the coordinator is {coordinator!r}; give process 0's address as HOST:PORT")
    if processes is not None and not 0 <= (process or 0) < processes:
        raise SpecjaxError(f"there is no process {process} among {processes}; count them from 0")
    # JAX listens on every interface unless it is told otherwise.
    is_local = (coordinator or "").startswith(("127.", "localhost:", "[::1]:"))
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process,
            cluster_detection_method=None if detect else "deactivate",
            initialization_timeout=JOIN_SECONDS,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            coordinator_bind_address=coordinator if is_local else None,
        )
    except (ValueError, RuntimeError) as error:
        remedy = "check --coordinator, --num-processes and --process-id"
        raise SpecjaxError(f"the other processes were not found ({brief(error)}); {remedy}") from None


def require_agreement(what: str, *values: object) -> None:
    """Processes that went on with different inputs would hang, or mix their texts."""
    if jax.process_count() > 1:
        digest = np.frombuffer(hashlib.sha256(repr(values).encode()).digest(), np.uint32)
        if (multihost_utils.process_allgather(digest) != digest).any():
            raise SpecjaxError(f"the processes were given different {what}; give every one the same")
