"""Generated answers and the target's features, on disk.

Each is filed under a hash of all that made it, so runs can share a store, and none can read a stale entry.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float
from safetensors.numpy import save

from specjax.engine import hosts
from specjax.engine.request import Request
from specjax.models.checkpoints.weights import mapped_tensors
from specjax.utils import files
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json

MARKER = "store.json"
FORMAT = {"format": "specjax-distill-data", "format_version": 1}


def _key(generator: object, request: Request) -> str:
    """Part of the format. An option that is off does not count, so that a new one keeps stored answers."""
    params = request.params
    always = {"prompt": request.prompt, "budget": request.budget, "settings": params.filters}
    always |= {"seed": request.key, "end_tokens": request.end_tokens, "stop": params.stop or ()}
    names = "logit_bias", "presence_penalty", "frequency_penalty", "min_new_tokens", "regex"
    if_on = {name: getattr(params, name) for name in names} | {"thought_marks": request.thought_marks}
    return files.digest([generator, always | {name: value for name, value in if_on.items() if value}])


class Store:
    """The caller holds the folder's lock. Every host adds the same entries, and the first writes them."""

    def __init__(self, folder: Path, date: str | None = None) -> None:
        """A new store records `date`, the today of its prompts' chat template, for the runs that share it."""
        self.folder, self._answers_path = folder, folder / "answers.jsonl"
        self._answers: dict[str, Json] = {}
        hosts.on_first(lambda: self._prepare(date))
        with hosts.failing_together():
            for number, record in files.read_records(self._answers_path):
                tokens = record.get("tokens")
                if not isinstance(tokens, list) or {type(token) for token in tokens} != {int}:
                    raise SpecjaxError(f"{str(self._answers_path)!r}: line {number} has no tokens; delete it")
                self._answers[str(record.get("key"))] = record
        hosts.require_agreement("stored answers", len(self._answers))

    def _prepare(self, date: str | None) -> None:
        if not (marker := self.folder / MARKER).exists():
            if any(not path.name.startswith(".") for path in self.folder.glob("*")):
                raise SpecjaxError(f"{str(self.folder)!r} holds other files; choose another data.folder")
            with files.explained_writing(self.folder):
                self.folder.mkdir(exist_ok=True)
            files.write_json(marker, FORMAT | ({"date": date} if date else {}))
        files.require_format(marker, FORMAT)
        with files.explained_writing(self.folder):
            (self.folder / "features").mkdir(exist_ok=True)
        files.mend_ending(self._answers_path)

    def answer(self, generator: object, request: Request) -> list[int] | None:
        return self._answers.get(_key(generator, request), {}).get("tokens")

    def seconds(self, generator: object, request: Request) -> float:
        """The answer's share of the time that generating took."""
        return self._answers[_key(generator, request)].get("seconds", 0.0)

    def add_answer(self, generator: object, request: Request, tokens: list[int], seconds: float) -> None:
        key = _key(generator, request)
        record = {"key": key, "tokens": tokens, "seconds": round(seconds, 3)}
        hosts.on_first(lambda: files.append_record(self._answers_path, record))
        self._answers[key] = record

    def _features_path(self, reader: object, tokens: Sequence[int]) -> Path:
        name = files.digest([reader, list(tokens)]).removeprefix("sha256:")[:32]
        return self.folder / "features" / f"{name}.safetensors"

    def has_features(self, reader: object, tokens: Sequence[int]) -> bool:
        return self._features_path(reader, tokens).exists()

    def features(self, reader: object, tokens: Sequence[int], width: int) -> Float[np.ndarray, "T-1 F"]:
        """At every token but the last, which the target never reads."""
        path = self._features_path(reader, tokens)
        with contextlib.suppress(SpecjaxError, KeyError):
            if (features := mapped_tensors(path)["features"]).shape == (len(tokens) - 1, width):
                return features
        raise SpecjaxError(f"{str(path)!r} is damaged; delete it, and run the same command again")

    def add_features(
        self, reader: object, tokens: Sequence[int], features: Float[np.ndarray, "T-1 F"]
    ) -> None:
        content = save({"features": np.ascontiguousarray(features)})
        hosts.on_first(lambda: files.write_atomically(self._features_path(reader, tokens), content))
