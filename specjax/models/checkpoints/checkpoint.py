"""A published model: its config and tokenizer at once, and its weights on demand."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from transformers import AutoTokenizer

from specjax.models.checkpoints.adapters import AdaptedFiles, model_files
from specjax.models.checkpoints.hub import TOKENIZERS
from specjax.models.checkpoints.tokenization import end_of_turn_token, have_same_ids
from specjax.models.checkpoints.weights import StoredWeights
from specjax.models.config import ModelConfig
from specjax.models.families import parse_config
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.files import Json

# The layers above add readers for what is not a language model. Each gives None for any other config.
READERS: list[Callable[[Json], ModelConfig | None]] = []


def read_config(raw: Json) -> ModelConfig:
    return next(filter(None, (read(raw) for read in READERS)), None) or parse_config(raw)


class Checkpoint:
    generation_config: Json = {}  # noqa: RUF012 (never changed in place)

    def __init__(self, name: str | os.PathLike[str]) -> None:
        if not isinstance(name, str | os.PathLike) or not os.fspath(name):
            raise SpecjaxError(f"{name!r:.80} does not name a model; give a hub id or a folder")
        self.name = os.fspath(name)
        with self._named_errors():
            self._files = model_files(self.name)
            raw = self._files.read_json("config.json")
            if raw is None:
                raise SpecjaxError("config.json is missing; give a model in the Hugging Face layout")
            self.raw, self.config = raw, read_config(raw)
            if isinstance(self._files, AdaptedFiles) and (storage := self.config.quantisation):
                self.config = replace(self.config, quantisation=self._files.adapted(storage))
            self.tokenizer = self._read_tokenizer()
            stated = self._files.read_json("generation_config.json")
            self.generation_config = raw if stated is None else stated  # as in transformers
            self.end_tokens = self._read_end_tokens(stated or {})

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except SpecjaxError as error:
            raise SpecjaxError(f"{self.name!r}: {error}") from None

    def _read_tokenizer(self) -> Any:
        """None if the model comes without one. It then takes and gives token ids alone."""
        if TOKENIZERS.isdisjoint(self._files.small_files()):
            return None
        try:
            with self._files.in_plain_utf8() as plain:
                loaded = AutoTokenizer.from_pretrained(plain, trust_remote_code=False, local_files_only=True)
        except Exception as error:  # tokenizers raises bare Exceptions
            cause = f"the tokenizer cannot be read ({brief(error)})"
            raise SpecjaxError(f"{cause}; fetch its files again") from None
        if not loaded.chat_template:  # a multimodal model may keep it with its processor
            loaded.chat_template = (self._files.read_json("chat_template.json") or {}).get("chat_template")
        return loaded

    def _read_end_tokens(self, generation_config: Json) -> tuple[int, ...]:
        stated = self.raw.get("eos_token_id")
        if stated is None and isinstance(text := self.raw.get("text_config"), dict):
            stated = text.get("eos_token_id")
        ids = generation_config.get("eos_token_id", stated)
        ids = [] if ids is None else ids if isinstance(ids, list) else [ids]
        if not all(type(token) is int for token in ids):
            raise SpecjaxError(f"eos_token_id is {ids!r:.80}; make it an id or a list of ids")
        return tuple(token for token in ids if 0 <= token < self.config.vocabulary)

    @functools.cached_property
    def chat_end_tokens(self) -> tuple[int, ...]:
        """`end_tokens`, and those that end a turn. A fine-tune's configs may name only its base's."""
        if not getattr(self.tokenizer, "chat_template", None):
            return self.end_tokens
        ids = *self.end_tokens, self.tokenizer.eos_token_id, end_of_turn_token(self.tokenizer)
        return tuple(dict.fromkeys(x for x in ids if x is not None and x < self.config.vocabulary))

    def weights(
        self,
        expected: dict[str, tuple[int, ...]],
        fallback_weights: Callable[[], StoredWeights] | None = None,
    ) -> StoredWeights:
        with self._named_errors():
            adapter = self._files.adapter(self.config) if isinstance(self._files, AdaptedFiles) else None
            return StoredWeights(self._files.weight_files(), self.config, expected, fallback_weights, adapter)

    def companion_files(self) -> dict[str, bytes]:
        """The tokenizer and the generation config."""
        with self._files.in_plain_utf8() as folder:
            return {x: (folder / x).read_bytes() for x in self._files.small_files() if x != "config.json"}

    def revision(self) -> str:
        with self._named_errors():
            return self._files.revision()

    def require_same_tokenizer(self, draft: "Checkpoint") -> None:
        """For what cannot translate: a head, or a student."""
        if not have_same_ids(self.tokenizer, draft.tokenizer):
            raise SpecjaxError(
                f"{self.name!r} and {draft.name!r} have different tokenizers; "
                "to train a draft, or to use a head, choose one with the target's tokenizer"
            )
