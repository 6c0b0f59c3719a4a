"""Generated answers and the target's features, on disk.

Each is filed under a hash of all that made it, so runs can share a store, and none can read a stale entry.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from safetensors.numpy import save

from specjax.engine.request import Request
from specjax.models.checkpoints.weights import mapped_tensors
from specjax.utils import files
from specjax.utils.errors import SpecjaxError

FORMAT = {"format": "specjax-distill-data", "format_version": 1}


def _key(generator: Any, request: Request) -> str:
    fields = "prompt", "budget", "settings", "seed", "end_tokens", "stop"
    return files.digest([generator, {field: getattr(request, field) for field in fields}])


class Store:
    """The caller holds `files.sole_writer` on the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._answers_path, marker = folder, folder / "answers.jsonl", folder / "store.json"
        if not marker.exists():
            if any(not path.name.startswith(".") for path in folder.iterdir()):
                raise SpecjaxError(f"{str(folder)!r} holds other files; choose another data.folder")
            files.write_json(marker, FORMAT)
        files.require_format(marker, FORMAT)
        with files.explained_writing(folder):
            (folder / "features").mkdir(exist_ok=True)
        files.mend_ending(self._answers_path)
        self._answers: dict[str, dict[str, Any]] = {}
        for number, record in files.read_records(self._answers_path):
            tokens = record.get("tokens")
            if not isinstance(tokens, list) or {type(token) for token in tokens} != {int}:
                raise SpecjaxError(f"{str(self._answers_path)!r}: line {number} has no tokens; delete it")
            self._answers[str(record.get("key"))] = record

    def answer(self, generator: Any, request: Request) -> list[int] | None:
        return self._answers.get(_key(generator, request), {}).get("tokens")

    def seconds(self, generator: Any, request: Request) -> float:
        """The answer's share of the time that generating took."""
        return self._answers[_key(generator, request)].get("seconds", 0.0)

    def add_answer(self, generator: Any, request: Request, tokens: list[int], seconds: float) -> None:
        key = _key(generator, request)
        record = {"key": key, "tokens": tokens, "seconds": round(seconds, 3)}
        files.append_record(self._answers_path, record)
        self._answers[key] = record

    def _features_path(self, reader: Any, tokens: Sequence[int]) -> Path:
        name = files.digest([reader, list(tokens)]).removeprefix("sha256:")[:32]
        return self.folder / "features" / f"{name}.safetensors"

    def has_features(self, reader: Any, tokens: Sequence[int]) -> bool:
        return self._features_path(reader, tokens).exists()

    def features(self, reader: Any, tokens: Sequence[int], width: int) -> Float[np.ndarray, "T-1 F"]:
        """At every token but the last, which the target never reads."""
        path = self._features_path(reader, tokens)
        with contextlib.suppress(SpecjaxError, KeyError):
            if (features := mapped_tensors(path)["features"]).shape == (len(tokens) - 1, width):
                return features
        raise SpecjaxError(f"{str(path)!r} is damaged; delete it, and run the same command again")

    def add_features(self, reader: Any, tokens: Sequence[int], features: Float[np.ndarray, "T-1 F"]) -> None:
        content = save({"features": np.ascontiguousarray(features)})
        files.write_atomically(self._features_path(reader, tokens), content)
