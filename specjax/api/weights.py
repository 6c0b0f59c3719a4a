"""Reads the weights that are not loaded yet, once every check of their files and of the memory has passed."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from specjax.core.protocols import Model
from specjax.engine import hosts, memory
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.checkpoints.toy import Untrained
from specjax.models.checkpoints.weights import StoredWeights
from specjax.models.network import Network, WeightFormat

log = logging.getLogger(__name__)

Loaded = dict[tuple[Checkpoint, WeightFormat], Any]


def load_missing(
    models: Sequence[tuple[Checkpoint, Network | Model]],
    loaded: Loaded,
    stored_weights: Callable[[Checkpoint, Network], StoredWeights],
    mesh: Mesh,
) -> list[Network | Model]:
    """Each model with its weights. A user's own has them already."""
    missing = [
        (checkpoint, model)
        for checkpoint, model in models
        if isinstance(model, Network) and (checkpoint, model.weight_format) not in loaded
    ]
    memory.require_room([*loaded.values(), *(x for _, x in missing)], mesh, memory.room_on_each_device(mesh))
    missing.reverse()  # the draft first, as its download is the shorter
    stored = [stored_weights(*pair) for pair in missing]
    if jax.process_count() > 1:  # a folder's first hash reads all of it
        hosts.require_agreement("weights", [x.revision() for x, _ in missing if not isinstance(x, Untrained)])
    for (checkpoint, model), weights in zip(missing, stored, strict=True):
        log.info("Loading %s", checkpoint.name)
        with memory.explained_exhaustion():
            model.identity = getattr(weights, "identity", None)  # random weights have none
            model.load_weights(weights.read)
            model.identity = None
        loaded[checkpoint, model.weight_format] = model
    hosts.wait_for_all()
    return [loaded[source, x.weight_format] if isinstance(x, Network) else x for source, x in models]
