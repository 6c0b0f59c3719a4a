"""What the loop tells a drafter, a verifier or a policy about the text so far."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Float32, Int, Key

from specjax.core import sampling
from specjax.core.protocols.answers import LONGEST_MATCH, Answers, prompt_keys
from specjax.core.protocols.model import Model
from specjax.core.protocols.processor import ProcessorState
from specjax.core.protocols.spans import PyTree
from specjax.utils.errors import SpecjaxError


@struct.dataclass
class Effort:
    """How far drafting should go in this round. The bounds are in accepted tokens. A drafter may ignore it.

    Attributes:
        depth, top_k: Those of a `Tree`, whose `nodes` is the width. Otherwise 0.
    """

    least_step: Float32[Array, ""]  # what one more pass of the drafter must be expected to gain
    least_node: Float32[Array, ""]  # a draft with a smaller path probability is not worth verifying
    branches: bool = struct.field(pytree_node=False)  # may the draft be a tree?
    # Those of a `Tree`, or 0 where the shape is the drafter's to choose.
    depth: int = struct.field(pytree_node=False, default=0)
    top_k: int = struct.field(pytree_node=False, default=0)


@dataclass(frozen=True, eq=False)
class BoundModel:
    """A model, with its weights as the program's arguments."""

    model: Model
    params: PyTree
    cache: PyTree = None  # to be read only: it holds all of the text but the last token


@struct.dataclass
class Context:
    """What a part may know: the text so far is `tokens[row, :length[row]]`."""

    tokens: Int[Array, "B S"]
    length: Int[Array, " B"]
    active: Bool[Array, " B"]  # drafts for other rows are ignored
    _settings: sampling.SamplingArrays
    _seen: Bool[Array, "B V"]
    _keys: Key[Array, "B N"] | None  # a policy has none
    _vocabulary: int = struct.field(pytree_node=False)  # V, less any padding
    effort: Effort | None = None  # None unless gamma is "auto" or a `Tree`
    max_drafts: Int[Array, " B"] | None = None  # a policy's choice; drafts past it are not verified
    remaining: Int[Array, " B"] | None = None  # the most tokens that are still to come
    unread: Int[Array, " B"] | None = None  # for a policy: the tokens that a deferring drafter lacks
    prompt_length: Int[Array, " B"] | None = None
    # Not among the leaves, which all lead with B under a fixed gamma, so that a drafter can map over rows.
    history: Answers | None = struct.field(pytree_node=False, default=None)  # if anything reads it
    lookup: bool | str = struct.field(pytree_node=False, default=True)  # whose guess joins a tree
    is_traced: bool = struct.field(pytree_node=False, default=False)  # does a request want `Draft.probs`?
    _target: BoundModel | None = struct.field(pytree_node=False, default=None)
    _processors: ProcessorState | None = None

    @property
    def has_processors(self) -> bool:
        """Are there processors or a grammar, for `draw` and `preferences` to apply?"""
        return self._processors is not None

    @property
    def logit_width(self) -> int:
        return self._seen.shape[1]

    def final_norm(self, features: Float[Array, "*rows H"]) -> Float32[Array, "*rows H"]:
        """The target's final norm: from its last layer's output to what `unembed` takes."""
        assert self._target is not None
        normed = self._target.model.final_norm(self._target.params, _as_nodes(features))
        return normed.reshape(features.shape)

    def unembed(self, hidden: Float[Array, "*rows H"]) -> Float32[Array, "*rows V"]:
        """The target's output layer."""
        assert self._target is not None
        nodes = _as_nodes(hidden)
        logits = self._target.model.unembed(self._target.params, nodes, jnp.ones(nodes.shape[:2], bool))
        return logits.reshape(*hidden.shape[:-1], -1)

    def _key(self, step: int | Int[Array, ""]) -> Key[Array, " B"]:
        if self._keys is None:
            raise SpecjaxError("a policy has no noise to draw with; draw in a drafter")
        return self._keys[:, step]

    def _usable(self, logits: Float[Array, "... any"]) -> Float32[Array, "... any"]:
        return jnp.nan_to_num(logits[..., : self._vocabulary].astype(jnp.float32), posinf=1e30, neginf=-1e30)

    def _processed(
        self, logits: Float32[Array, "B any"], path: Int[Array, "B D"] | None, step: int | Int[Array, ""]
    ) -> Float32[Array, "B any"]:
        """After `path[:, :step]`. Without a path, only the first step's state is known."""
        if self._processors is None:
            return logits
        state = self._processors if path is None else self._processors.along(path, step)
        whole = jnp.pad(logits, ((0, 0), (0, self.logit_width - logits.shape[1])), constant_values=-jnp.inf)
        changed = state.processed(whole)[0][:, : logits.shape[1]]
        is_known = (path is not None) | (step == 0)
        return jnp.where(is_known & (changed > -jnp.inf).any(-1, keepdims=True), changed, logits)

    def preferences(
        self,
        logits: Float32[Array, "B K any"],
        step: int | Int[Array, ""],
        paths: Int[Array, "B K D"] | None = None,
        raw: bool = False,
    ) -> Float32[Array, "B K any"]:
        """For a tree's drafts at depth `step` + 1: the logits, under each row's settings and with the noise
        that the target will draw with. If they were the target's, it would choose the highest.

        Processors need `paths`: the drafts on the way to each of the K nodes, its own included.
        With `raw`, they alone are applied.
        """
        if self.has_processors:
            logits = jax.vmap(lambda x, path: self._processed(x, path, step), 1, 1)(
                self._usable(logits), paths
            )
        if raw:
            return self._usable(logits)
        is_sampled = self._settings.temperature > 0
        warm = replace(self._settings, temperature=jnp.where(is_sampled, self._settings.temperature, 1))

        def as_drawn(x: Array) -> Array:
            logq = sampling.distribution(x, warm, self._seen[:, : x.shape[2]], self.tokens[:, None, :0])
            noise = sampling.noise(self._key(step), x.shape[2]) * is_sampled[:, None]
            return (logq + noise[:, None]) * warm.temperature[:, None, None]

        is_changed = is_sampled | (self._settings.repetition_penalty != 1)
        return sampling.if_any(is_changed, as_drawn, lambda x: x, logits[..., : self._vocabulary])

    def _prompt_keys(self) -> Array:
        return jnp.asarray(prompt_keys(self.tokens, jnp.asarray(self.prompt_length)))

    def earlier_answers(self, count: int) -> Int[Array, "B count"]:
        """The last `count` tokens of the finished answers to each row's prompt, with -1 where there is none.

        Each answer comes after a -1 and the prompt's last tokens.
        """
        if self.history is None:
            return jnp.full((len(self.length), count), -1)
        return self.history.latest(self._prompt_keys(), count)

    def siblings(self, most: int) -> Int[Array, "B others S"]:
        """What up to `most` other rows with the same prompt have answered, as in `earlier_answers`."""
        keys, (rows, capacity) = self._prompt_keys(), self.tokens.shape
        order, slot, ahead = jnp.argsort(keys), jnp.arange(capacity), jnp.arange(1, min(most + 1, rows))
        first, end = (jnp.searchsorted(keys[order], keys, side)[:, None] for side in ("left", "right"))
        others = order[first + (jnp.argsort(order)[:, None] - first + ahead) % (end - first)]
        start = jnp.asarray(self.prompt_length)[:, None] - LONGEST_MATCH
        answers = jnp.where((slot >= start) & (slot < self.length[:, None]), self.tokens, -1)
        return jnp.where((ahead < end - first)[..., None], answers[others], -1)

    def last(self, count: int) -> Int[Array, "B count"]:
        """Each row's last `count` tokens, with -1 before the start of the text."""
        positions = self.length[:, None] + jnp.arange(-count, 0)
        return jnp.where(positions >= 0, jnp.take_along_axis(self.tokens, positions, 1, mode="clip"), -1)

    def draw(
        self,
        logits: Float[Array, "B any"],
        step: int | Int[Array, ""],
        drafts: Int[Array, "B W"] | None = None,
    ) -> tuple[Int[Array, " B"], Float32[Array, "B V"]]:
        """Draws draft number `step` under each row's settings, and returns it with its `logq`.

        The logits may be narrower or wider than the target's. The repetition penalty and the processors
        also follow `drafts[:, :step]`, if they are given.
        """
        logits = self._processed(self._usable(logits), drafts, step)
        missing = self.logit_width - logits.shape[1]
        logits = jnp.pad(logits, ((0, 0), (0, missing)), constant_values=-jnp.inf)
        drafts = self.tokens[:, :0] if drafts is None else drafts
        recent = jnp.where(jnp.arange(drafts.shape[1]) < step, drafts, -1)
        logq = sampling.distribution(logits[:, None], self._settings, self._seen, recent[:, None])[:, 0]
        return sampling.draw(logq, self._key(step)), logq


def _as_nodes(x: Float[Array, "*rows H"]) -> Float32[Array, "B N H"]:
    return x.astype(jnp.float32).reshape(len(x) if x.ndim > 1 else 1, -1, x.shape[-1])
