"""Finds a model's files, in a folder or on the Hugging Face hub. Weights are fetched only when asked for."""

import codecs
import contextlib
import fnmatch
import hashlib
import json
import logging
import os
import re
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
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
_PICKLES = "pytorch_model*.bin"
# `weights_only` has torch refuse code. Copies, as safetensors takes no tensors that share memory.
_CONVERTER = (
    "import os, sys, glob, torch, safetensors.torch as s; os.chdir(sys.argv[1]); "
    f"s.save_file({{k: x.contiguous().clone() for f in glob.glob('{_PICKLES}') "
    f"for k, x in torch.load(f, 'cpu', weights_only=True).items()}}, '{_SINGLE}')"
)


def _read(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def small_files(folder: Path) -> set[Path]:
    return {path for pattern in _SMALL_FILES for path in folder.glob(pattern) if path.is_file()}


def _read_json(path: Path) -> Json | None:
    if not path.exists():
        return None
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is over {MAX_JSON_BYTES:,} bytes")
        if not isinstance(value := json.loads(path.read_bytes()), dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise SpecjaxError(
            f"{path.name} cannot be read ({brief(error)}); mend it, or fetch it again"
        ) from None
    return {key.strip().lower(): item for key, item in value.items()}


def _weight_names(folder: Path) -> list[str]:
    if (folder / _SINGLE).exists() or (index := _read_json(folder / _INDEX)) is None:
        return [_SINGLE]
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or any(Path(str(name)).name != name for name in shards.values()):
        raise SpecjaxError(f"{_INDEX} does not map weights to files beside it; fetch it again")
    return sorted(set(shards.values()))


def _is_whole(snapshot: Path) -> bool:
    with contextlib.suppress(SpecjaxError):
        return all((snapshot / name).exists() for name in ("config.json", *_weight_names(snapshot)))
    return False


def without_revision(name: str) -> str:
    """A folder's full path, or the hub id in `org/model@revision`, as other libraries want them."""
    folder = os.path.expanduser(name)
    return os.path.abspath(folder) if os.path.isdir(folder) else name.partition("@")[0]


class ModelFiles:
    """`name` is a folder, `org/model` or `org/model@revision`: a branch, a tag or a commit."""

    def __init__(self, name: str) -> None:
        self.name, self._online, self._is_ahead = name, False, False
        self.folder = Path(os.path.expanduser(name))
        self._is_local = os.path.isdir(self.folder)
        if os.path.isfile(self.folder):
            raise SpecjaxError("it is a file; give the folder that holds config.json and the weights")
        if self._is_local:
            return
        self._repo, at, revision = name.partition("@")
        self._revision = revision or None
        if at and os.path.isdir(os.path.expanduser(self._repo)):
            raise SpecjaxError("a folder has no revisions; leave out the @ and what follows it")
        if at and not re.fullmatch(r"\w[\w.+=-]*(/\w[\w.+=-]*)*", revision):
            raise SpecjaxError(f"{revision!r} is not a revision; put a branch, a tag or a commit after the @")
        with self._hub_errors():
            self.folder = self._fetch_small_files()

    def _fetch_small_files(self) -> Path:
        validate_repo_id(self._repo)
        known = try_to_load_from_cache(self._repo, "config.json", revision=self._revision)
        cached = Path(known).parent if isinstance(known, str) else None
        try:
            # One quick question first: downloads retry for a long time when the hub is out of reach.
            about = HfApi().model_info(self._repo, revision=self._revision, timeout=HUB_SECONDS)
        except Exception:
            if cached is None:
                raise
            return cached if self._revision or _is_whole(cached) else self._earlier_download(cached)
        self._online, self._listed = True, {file.rfilename for file in about.siblings or []}
        # Fetching by commit leaves the cache's branch at the weights that it has, until the new ones are in.
        self._is_ahead = cached is not None and cached.name != about.sha and _is_whole(cached)
        with disable_progress_bars():
            folder = snapshot_download(
                self._repo,
                revision=about.sha if self._is_ahead else self._revision,
                allow_patterns=[*_SMALL_FILES, _INDEX],
                ignore_patterns=["*/*"],
            )
        return Path(str(folder))

    def _earlier_download(self, latest: Path) -> Path:
        """Other programs move the cache's main branch as soon as they read a config."""
        refs = (latest.parents[1] / "refs").rglob("*")
        of_other_branches = {path.read_text() for path in refs if path.is_file()}
        whole = [x for x in latest.parent.iterdir() if x.name not in of_other_branches and _is_whole(x)]
        if not whole:
            return latest
        newest = max(whole, key=lambda snapshot: snapshot.stat().st_mtime)
        log.warning("The hub is out of reach; using %s@%s, which is downloaded", self._repo, newest.name)
        return newest

    @contextlib.contextmanager
    def _hub_errors(self) -> Iterator[None]:
        try:
            yield
        except GatedRepoError:
            remedy = f"ask for access at huggingface.co/{self._repo}, then run `hf auth login`"
            raise SpecjaxError(f"the model is gated; {remedy}") from None
        except RevisionNotFoundError:
            remedy = "give a branch, a tag or a commit of that model"
            raise SpecjaxError(f"the hub has no revision {self._revision!r}; {remedy}") from None
        except (RepositoryNotFoundError, HFValidationError):
            remedy = "check the spelling, or run `hf auth login` if it is private"
            raise SpecjaxError(f"no such folder, and no such model on the hub; {remedy}") from None
        except Exception as error:  # the HTTP client's own errors share no base with the hub's
            remedy = "check the name, the network and the disk, or give a local folder"
            raise SpecjaxError(f"could not be fetched from the hub ({brief(error)}); {remedy}") from None

    def read_json(self, filename: str) -> Json | None:
        return _read_json(self.folder / filename)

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
        names = _weight_names(self.folder)
        for name in names:
            if (self.folder / name).exists():
                continue
            if not self._is_local and not self._online:
                raise SpecjaxError(
                    f"{name} is not downloaded and the hub is out of reach; connect and try again"
                )
            if self._is_local or name not in self._listed:
                raise self._missing(name)
            log.info("Downloading %s of %s", name, self.name, extra={"download": True})
            with self._hub_errors():
                hf_hub_download(self._repo, name, revision=self.folder.name)
        if self._is_ahead:
            with self._hub_errors():
                hf_hub_download(self._repo, "config.json", revision=self._revision)  # moves the branch
            self._is_ahead = False
        return [self.folder / name for name in names]

    def _missing(self, name: str) -> SpecjaxError:
        present = os.listdir(self.folder) if self._is_local else self._listed
        if name != _SINGLE or not fnmatch.filter(present, _PICKLES):
            return SpecjaxError(f"{name} is missing; give a model whose weights are saved as safetensors")
        folder = str(self.folder) if self._is_local else self._repo.replace("/", "--")
        command = f'python -c "{_CONVERTER}" {shlex.quote(folder)}'
        if not self._is_local:
            command = (
                f"hf download {self._repo} --revision {self.folder.name} --local-dir {folder} && {command}"
            )
        return SpecjaxError(
            "its weights are a pickle, which can run code; to get a folder that loads, "
            f"run this where torch and safetensors are installed: {command}"
        )
