"""From a model's name to its checkpoint."""

import os

from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.checkpoints.toy import Untrained, toy_model

Name = str | os.PathLike[str]


def open_model(name: Name) -> Checkpoint:
    """A hub id, a folder, `toy:target`, `toy:draft` or `random:MODEL`."""
    if isinstance(name, str) and name.startswith("random:"):
        return Untrained(name, open_model(name.removeprefix("random:")))
    return toy_model(name) if isinstance(name, str) and name.startswith("toy:") else Checkpoint(name)
