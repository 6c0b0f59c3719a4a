"""The first release knew a local checkpoint by samples of its weights, and its runs still resume."""

import contextlib
import hashlib
from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING

from specjax.models.checkpoints.fingerprints import last_change
from specjax.utils.files import Json

if TYPE_CHECKING:  # reading a run needs no JAX
    from specjax.models.checkpoints.checkpoint import Checkpoint
    from specjax.models.checkpoints.hub import ModelFiles

_SAMPLES, _SAMPLE_BYTES = 1024, 4096


def with_whole_hashes(manifest: Json, checkpoints: Iterable["Checkpoint"]) -> Json:
    """Samples stand for the whole only if no weight file has been written since the run began."""
    if "dependencies" in manifest:  # which came with whole hashes
        return manifest
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):  # a damaged one is refused
        started = datetime.fromisoformat(manifest["started"]).timestamp()
        whole = {
            _sampled(each._files): each.revision()
            for each in checkpoints
            if each.revision().startswith("sha256:") and last_change(each._files.weight_files()) < started
        }
        return manifest | {"revisions": {name: whole.get(x, x) for name, x in manifest["revisions"].items()}}
    return manifest


def _sampled(model: "ModelFiles") -> str:
    hashed = hashlib.sha256(repr(model.read_json("config.json")).encode())
    for path in model.weight_files():
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                hashed.update(file.read(_SAMPLE_BYTES))
    return f"sha256:{hashed.hexdigest()}"
