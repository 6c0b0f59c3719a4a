"""Between a checkpoint's own names and shapes and ours."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from specjax.models.family import View, as_stored

# What torch.compile, FSDP, activation checkpointing and PEFT put around any layer.
_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\.")
# What DDP, PEFT, TRL and transformers put around the whole model.
_PREFIXES = re.compile(r"^((module|base_model|pretrained_model|model|transformer|language_model)\.)+")
# Buffers that old files hold, the value heads of reinforcement learning, and what only training a head needs.
_NOT_WEIGHTS = re.compile(
    r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$|^(v_head|value_head|score)\.|^t2d$|^verifier_"
)
_OTHER_MODALITIES = re.compile(
    r"(visual|vision_tower|audio_tower|multi_modal_projector|embed_(vision|audio))\."
)
MERGE = "merge it into the weights with PEFT's merge_and_unload(), and save that in a new folder"


def plain_name(key: str) -> str | None:
    """Without wrappers and prefixes. None for what is no weight of a text model."""
    name = _PREFIXES.sub("", _WRAPPERS.sub("", key)).replace("midlayer.", "layers.0.")
    return None if _NOT_WEIGHTS.search(name) or _OTHER_MODALITIES.match(name) else name


class Published(NamedTuple):
    """A stored tensor, and our weights in it."""

    key: str | tuple[str, ...]  # experts that are stored one by one have a key each
    shape: tuple[int, ...]
    views: dict[str, View]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return (
            {self.key: self.shape} if isinstance(self.key, str) else dict.fromkeys(self.key, self.shape[1:])
        )

    def joined(self, read: Callable[[str], Any]) -> dict[str, Any]:
        """By their keys, from our weights."""
        ours = {name: read(name) for name in self.views}
        whole = next(iter(ours.values()))
        if list(self.views.values()) != [as_stored]:
            # Views only move entries and add constants, so their transpose undoes them.
            zeros = jnp.zeros(self.shape, whole.dtype)
            offsets, undo = jax.vjp(lambda x: {name: view(x) for name, view in self.views.items()}, zeros)
            (whole,) = undo(jax.tree.map(jnp.subtract, ours, offsets))
        return {self.key: whole} if isinstance(self.key, str) else dict(zip(self.key, whole, strict=True))

    def split(self, given: Mapping[str, Any], read: Callable[[str], Any]) -> dict[str, Any]:
        """Our weights, if any of its keys is given. `read` gives the experts that are not."""
        if given.keys().isdisjoint(self.shapes):
            return {}
        if isinstance(self.key, str):
            whole = given[self.key]
        else:
            kept = {} if given.keys() >= set(self.key) else self.joined(read)
            experts = [given[key] if key in given else kept[key] for key in self.key]
            library = np if all(isinstance(x, np.ndarray) for x in experts) else jnp
            is_mixed = len({x.dtype for x in experts}) > 1
            whole = library.stack([x.astype(np.float32) if is_mixed else x for x in experts])
        return {name: view(whole) for name, view in self.views.items()}
