"""From what a user gives as a model to its checkpoint."""

import math
import os

import numpy as np

from specjax.core.protocols import Model
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.checkpoints.toy import Untrained, toy_model
from specjax.models.config import LayerConfig, ModelConfig
from specjax.utils.errors import SpecjaxError
from specjax.utils.values import COUNT, checked_number

Name = str | os.PathLike[str]


def open_model(name: Name) -> Checkpoint:
    """A hub id, a folder, `toy:target`, `toy:draft` or `random:MODEL`."""
    if isinstance(name, str) and name.startswith("random:"):
        return Untrained(name, open_model(name.removeprefix("random:")))
    return toy_model(name) if isinstance(name, str) and name.startswith("toy:") else Checkpoint(name)


class OwnModel(Checkpoint):
    """A `Model` of the user's own. It has no files, and the sizes that it need not state are 0."""

    def __init__(self, model: Model, name: str | None = None) -> None:
        self.model, self.name, self.tokenizer = model, name or type(model).__name__, model.tokenizer
        with self._named_errors():
            vocabulary = checked_number("vocabulary", getattr(model, "vocabulary", None), COUNT)
            context = checked_number("context", model.context, (True, 2, math.inf))
            layers = (LayerConfig(),) * checked_number("layers", model.layers, (True, 0, 2**16))
            ids = np.ravel(np.array(model.end_tokens, object))
            self.end_tokens = tuple(checked_number("an end token", x, (True, 0, vocabulary - 1)) for x in ids)
            if self.tokenizer is not None and not hasattr(self.tokenizer, "apply_chat_template"):
                raise SpecjaxError("its tokenizer is not one of transformers; give one that is, or None")
        unstated = {"hidden": 0, "mlp": 0, "heads": 0, "kv_heads": 0, "head_dim": 0, "epsilon": 0}
        self.config = ModelConfig("own", vocabulary, context, layers=layers, tied=False, **unstated)  # type: ignore[arg-type]
