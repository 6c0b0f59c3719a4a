"""Finds a model's files, in a folder or on the Hugging Face hub. Weights are fetched only when asked for."""

import codecs
import contextlib
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import disable_progress_bars, validate_repo_id

from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.files import Json

log = logging.getLogger(__name__)

HUB_SECONDS = 5
MAX_JSON_BYTES = 2**26  # the largest published shard index is under a quarter of this
_SMALL_FILES = ["*config.json", "tokenizer*", "*tokens*.json", "vocab.json", "merges.txt", "chat_template.*"]
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SAMPLES, _SAMPLE_BYTES = 1024, 4096


def _read(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def small_files(folder: Path) -> set[Path]:
    return {path for pattern in _SMALL_FILES for path in folder.glob(pattern) if path.is_file()}


class ModelFiles:
    def __init__(self, name: str) -> None:
        self.name, self._online = name, False
        self.folder = Path(os.path.expanduser(name))
        self._is_local = os.path.isdir(self.folder)
        if os.path.isfile(self.folder):
            raise SpecjaxError("it is a file; give the folder that holds config.json and the weights")
        if not self._is_local:
            with self._hub_errors():
                self.folder = self._fetch_small_files()

    def _fetch_small_files(self) -> Path:
        validate_repo_id(self.name)
        try:
            # One quick question first: downloads retry for a long time when the hub is out of reach.
            listed = HfApi().model_info(self.name, timeout=HUB_SECONDS).siblings or []
        except Exception as unreachable:
            try:
                return Path(hf_hub_download(self.name, "config.json", local_files_only=True)).parent
            except OSError:
                raise unreachable from None
        self._online, self._listed = True, {file.rfilename for file in listed}
        with disable_progress_bars():
            patterns = [*_SMALL_FILES, _INDEX]
            return Path(str(snapshot_download(self.name, allow_patterns=patterns, ignore_patterns=["*/*"])))

    @contextlib.contextmanager
    def _hub_errors(self) -> Iterator[None]:
        try:
            yield
        except GatedRepoError:
            remedy = f"ask for access at huggingface.co/{self.name}, then run `hf auth login`"
            raise SpecjaxError(f"the model is gated; {remedy}") from None
        except (RepositoryNotFoundError, HFValidationError):
            remedy = "check the spelling, or run `hf auth login` if it is private"
            raise SpecjaxError(f"no such folder, and no such model on the hub; {remedy}") from None
        except Exception as error:  # the HTTP client's own errors share no base with the hub's
            remedy = "check the name, the network and the disk, or give a local folder"
            raise SpecjaxError(f"could not be fetched from the hub ({brief(error)}); {remedy}") from None

    def read_json(self, filename: str) -> Json | None:
        path = self.folder / filename
        if not path.exists():
            return None
        try:
            if path.stat().st_size > MAX_JSON_BYTES:
                raise ValueError(f"it is over {MAX_JSON_BYTES:,} bytes")
            if not isinstance(value := json.loads(path.read_bytes()), dict):
                raise ValueError("it is not a JSON object")
        except (OSError, ValueError, RecursionError) as error:
            raise SpecjaxError(
                f"{filename} cannot be read ({brief(error)}); mend it, or fetch it again"
            ) from None
        return {key.strip().lower(): item for key, item in value.items()}

    @contextlib.contextmanager
    def in_plain_utf8(self) -> Iterator[Path]:
        """A folder of the small files without byte-order marks, which transformers cannot read."""
        paths = small_files(self.folder)
        marked = {path for path in paths if _read(path, 0, 4).startswith(_MARKS)}
        if not marked:
            yield self.folder
            return
        with tempfile.TemporaryDirectory() as folder:
            for path in paths:
                content = path.read_bytes()
                plain = content.decode(json.detect_encoding(content)).encode() if path in marked else content
                Path(folder, path.name).write_bytes(plain)
            yield Path(folder)

    def revision(self) -> str:
        """The hub's commit, or for a folder a hash of its config and of samples from all over its weights."""
        if not self._is_local:
            return self.folder.name
        digest = hashlib.sha256(repr(self.read_json("config.json")).encode())
        for path in self.weight_files():
            size = path.stat().st_size
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                digest.update(_read(path, offset, _SAMPLE_BYTES))
        return f"sha256:{digest.hexdigest()}"

    def weight_files(self) -> list[Path]:
        """Downloads them if need be."""
        names = [_SINGLE]
        if not (self.folder / _SINGLE).exists() and (index := self.read_json(_INDEX)) is not None:
            shards = index.get("weight_map")
            if not isinstance(shards, dict) or any(Path(str(name)).name != name for name in shards.values()):
                raise SpecjaxError(f"{_INDEX} does not map weights to files beside it; fetch it again")
            names = sorted(set(shards.values()))
        for name in names:
            if (self.folder / name).exists():
                continue
            if not self._is_local and not self._online:
                raise SpecjaxError(
                    f"{name} is not downloaded and the hub is out of reach; connect and try again"
                )
            if self._is_local or name not in self._listed:
                raise SpecjaxError(f"{name} is missing; give a model whose weights are saved as safetensors")
            log.info("Downloading %s of %s", name, self.name, extra={"download": True})
            with self._hub_errors():
                hf_hub_download(self.name, name, revision=self.folder.name)
        return [self.folder / name for name in names]
