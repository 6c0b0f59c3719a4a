"""Drafts with a language model that has another tokenizer, through the tokens that both have.

It draws from its distribution over those alone (Timor et al., 2025), so every verifier stays exact. It
reads any other token as a few of its own, so a token's place in the text is not its slot in the cache.
"""

import functools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int
from transformers import PreTrainedTokenizerBase

from specjax.core.protocols import Context, Draft, Drafter, Model, PyTree, Span
from specjax.core.trees import pick
from specjax.drafters import expansion
from specjax.drafters.model import BACKLOG_CHUNK
from specjax.kernels.cache import SLOT_BLOCK
from specjax.models.checkpoints.tokenization import token_bytes
from specjax.utils.errors import SpecjaxError

MOST_PIECES = 8  # a longer token loses its middle, which costs only acceptance
SLOTS_PER_TOKEN = 2  # of the draft's cache, for each that the target's has


class Translation(NamedTuple):
    """For each of the target's tokens."""

    columns: Int[Array | np.ndarray, " V"]  # the draft's token that proposes it, or -1
    pieces: Int[Array | np.ndarray, "V P"]  # what the draft reads for it: at least one token, and then -1


def _pieces(text: bytes, ids: dict[bytes, int]) -> list[int]:
    """The longest token each time. A tokenizer would want whole characters, and might add a space."""
    found = []
    while text:
        size = next((size for size in range(len(text), 0, -1) if text[:size] in ids), 0)
        found += [ids[text[:size]]] if size else []
        text = text[size or 1 :]
    return found[:1] + found[1:][1 - MOST_PIECES :]


def _special_pairs(target: PreTrainedTokenizerBase, draft: PreTrainedTokenizerBase) -> dict[int, int]:
    """Added tokens of one name, and then the two that end a text or begin it."""
    theirs = draft.get_added_vocab()
    pairs = {index: theirs[name] for name, index in target.get_added_vocab().items() if name in theirs}
    for ours, other in ((target.eos_token_id, draft.eos_token_id), (target.bos_token_id, draft.bos_token_id)):
        if None not in (ours, other) and ours not in pairs and other not in pairs.values():
            pairs[ours] = other
    return pairs


@functools.lru_cache(2)
def translation(
    target: PreTrainedTokenizerBase, draft: PreTrainedTokenizerBase, vocabulary: int, draft_vocabulary: int
) -> Translation:
    """Of tokens with the same bytes the last counts, as SentencePiece's lone bytes come first."""
    target_bytes = token_bytes(target)
    ids = {text: index for index, text in token_bytes(draft).items() if index < draft_vocabulary}
    shared = {text: index for index, text in target_bytes.items() if text in ids and index < vocabulary}
    if not shared:
        raise SpecjaxError(
            "the target and the draft have no token in common; choose another draft, or 'lookup'"
        )
    pairs = {index: ids[text] for text, index in shared.items()} | _special_pairs(target, draft)
    names = {index: name.encode() for name, index in target.get_added_vocab().items()}
    columns, pieces = np.full(vocabulary, -1, np.int32), np.full((vocabulary, MOST_PIECES), -1, np.int32)
    for index in range(vocabulary):
        if pairs.get(index, draft_vocabulary) < draft_vocabulary:
            columns[index] = pieces[index, 0] = pairs[index]
        else:
            found = _pieces(target_bytes.get(index) or names.get(index, b""), ids) or [0]
            pieces[index, : len(found)] = found
    return Translation(columns, pieces)


class Params(NamedTuple):
    model: PyTree
    columns: Int[Array, " V"]
    pieces: Int[Array, "V P"]


class State(NamedTuple):
    cache: PyTree
    read: Int[Array, " B"]  # how many of the text's tokens the cache stands for
    ends: Int[Array, "B S"]  # for each of those, the slot after its last piece

    @property
    def filled(self) -> Int[Array, " B"]:
        return jnp.where(self.read > 0, pick(self.ends, self.read[:, None] - 1)[:, 0], 0)


class TranslatedDrafter(Drafter):
    """A row gets no drafts while its pieces do not fit the cache, or the model's `context`."""

    defers_prefill = True

    def __init__(self, model: Model, translation: Translation, context: int) -> None:
        self.model, self.context = model, context
        self.params = Params(model.params, *map(jnp.asarray, translation))

    def _room(self, capacity: int) -> int:
        return min(SLOTS_PER_TOKEN * capacity, self.context)

    def init(self, rows: int, capacity: int) -> State:
        cache = self.model.init_cache(rows, -(-self._room(capacity) // SLOT_BLOCK) * SLOT_BLOCK)
        return State(cache, jnp.zeros(rows, jnp.int32), jnp.zeros((rows, capacity), jnp.int32))

    def _next_pieces(self, params: Params, state: State, text: Span, size: int) -> tuple[Span, State]:
        """Of as many unread tokens as fit in a pass and in the cache, and the state that counts them."""
        offsets, filled = (state.read - text.start)[:, None] + jnp.arange(size), state.filled
        pieces = params.pieces[pick(text.tokens, offsets)]
        counts = (pieces >= 0).sum(-1, dtype=jnp.int32)
        ends, room = counts.cumsum(1), jnp.minimum(self._room(state.ends.shape[1]) - filled, size)
        is_taken = (offsets[:, :1] >= 0) & (offsets < text.count[:, None]) & (ends <= room[:, None])
        owners = (ends[:, None] <= jnp.arange(size)[:, None]).sum(-1)
        places = owners * pieces.shape[2] + jnp.arange(size) - pick(ends - counts, owners)
        taken = Span(offsets, state.read, is_taken.sum(1, dtype=jnp.int32))
        span = Span(pick(pieces.reshape(len(pieces), -1), places), filled, (counts * is_taken).sum(1))
        ends = taken.write(state.ends, filled[:, None] + ends)
        return span, state._replace(read=state.read + taken.count, ends=ends)

    def _read(
        self, params: Params, state: State, text: Span, size: int
    ) -> tuple[State, Float32[Array, "B 1 H"]]:
        """What is unread of `text`. Also gives the hidden state at each row's last piece."""

        def one_pass(span: Span, state: State) -> tuple[Array, PyTree]:
            hidden, _, cache = self.model.forward(params.model, state.cache, span)
            return pick(hidden, span.count[:, None] - 1), cache

        def go_on(carry: tuple[Span, State, Array]) -> tuple[Span, State, Array]:
            span, state, before = carry
            last, cache = one_pass(span, state)
            last = jnp.where(span.count[:, None, None] > 0, last, before)
            return *self._next_pieces(params, state._replace(cache=cache), text, size), last

        first = self._next_pieces(params, state, text, size)
        nothing = jnp.zeros_like(jax.eval_shape(one_pass, *first)[0])
        return jax.lax.while_loop(lambda carry: carry[0].count.any(), go_on, (*first, nothing))[1:]

    def prefill(self, params: Params, state: State, chunk: Span) -> State:
        return self._read(params, state, chunk, max(chunk.tokens.shape[1], MOST_PIECES))[0]

    def cut_back(self, state: State, length: Int[Array, " B"]) -> State:
        return state._replace(read=jnp.minimum(state.read, length))

    def can_cut_back(self, read: int, keep: int) -> bool:
        """Only the device knows how many slots that is, so it must be able to go back from any to any."""
        return super().can_cut_back(read, keep) and self.model.can_cut_back(self.context, 0)

    def _read_all(
        self, params: Params, state: State, context: Context, size: int
    ) -> tuple[State, Float32[Array, "B 1 H"]]:
        """The last token is always read again, for its hidden state."""
        length = jnp.where(context.active, context.length, 0)
        state = self.cut_back(state, jnp.maximum(context.length - 1, 0))
        return self._read(params, state, Span(context.tokens, jnp.zeros_like(length), length), size)

    def catch_up(self, params: Params, state: State, context: Context) -> State:
        return self._read_all(params, state, context, BACKLOG_CHUNK)[0]

    def _logits(
        self, params: Params, hidden: Float32[Array, "B N H"], live: Bool[Array, "B N"]
    ) -> Float32[Array, "B N V"]:
        own = self.model.unembed(params.model, hidden, live)
        is_shared = (params.columns >= 0) & (params.columns < own.shape[2])  # the output layer may be cut
        return jnp.where(is_shared, jnp.take(own, params.columns, -1, mode="clip"), -jnp.inf)

    def propose(self, params: Params, state: State, context: Context, width: int) -> tuple[Draft, State]:
        effort = context.effort
        size = BACKLOG_CHUNK if effort else max(width + 1, MOST_PIECES)
        state, hidden = self._read_all(params, state, context, size)
        # A tree's beams take more slots than it has nodes.
        beams = max(2 * width, effort.depth * effort.top_k if effort else 0)
        has_room = state.filled + beams <= self._room(state.ends.shape[1])
        ready = context.active & (state.read == context.length) & has_room

        def advance(span: Span, carried: None, cache: PyTree) -> expansion.Step:
            # Lookup's guess, or a token that a grammar forces, may not be shared. Its first piece stands in.
            span = replace(span, tokens=params.pieces[span.tokens, 0])
            hidden, _, cache = self.model.forward(params.model, cache, span)
            return expansion.Step(self._logits(params, hidden, span.live), None, cache)

        root = expansion.Step(self._logits(params, hidden, ready[:, None]), None, state.cache)
        expand = expansion.tree if effort and effort.branches and self.model.takes_trees else expansion.chain
        draft, cache = expand(advance, root, state.filled, replace(context, active=ready), width)
        return replace(draft, valid=jnp.asarray(draft.valid) & ready[:, None]), state._replace(cache=cache)
