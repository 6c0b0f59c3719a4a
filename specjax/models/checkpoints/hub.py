"""Finds a model's files, in a folder or on the Hugging Face hub. Weights are fetched only when asked for."""

import codecs
import contextlib
import fnmatch
import json
import logging
import os
import re
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache, utils

from specjax.models.checkpoints.fingerprints import fingerprint
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.files import Json, read_json

log = logging.getLogger(__name__)

HUB_RETRIES = 2  # with the library's five, a misspelt folder would take 23 s to refuse offline
_SMALL_FILES = ["*config.json", "tokenizer*", "*tokens*.json", "vocab.json", "merges.txt", "chat_template.*"]
_TEMPLATES = "additional_chat_templates/*.jinja"
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, _ADAPTER = "adapter_config.json", "adapter_model.safetensors"
TOKENIZERS = {"tokenizer.json", "vocab.json", "tokenizer.model"}
_PICKLES = "pytorch_model*.bin"
_MASK = "mask_embedding.pt"  # vLLM takes it in place of a block draft's embedding of its mask token
# `weights_only` has torch refuse code. Copies, as safetensors takes no tensors that share memory.
_CONVERTER = (
    "import os, sys, glob, torch, safetensors.torch as s; os.chdir(sys.argv[1]); "
    f"s.save_file({{k: x.contiguous().clone() for f in glob.glob('{_PICKLES}') "
    f"for k, x in torch.load(f, 'cpu', weights_only=True).items()}}, '{_SINGLE}')"
)


def _is_marked(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4).startswith(_MARKS)


def _is_small(name: str) -> bool:
    patterns = [_TEMPLATES] if "/" in name else [*_SMALL_FILES, _INDEX]
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _read_json(path: Path) -> Json | None:
    try:
        return read_json(path) if path.exists() else None
    except SpecjaxError as error:
        cause = f"{path.name} cannot be read ({brief(error.__context__)})"
        raise SpecjaxError(f"{cause}; mend it, or fetch it again") from None


def _weight_names(folder: Path) -> list[str]:
    if (folder / _SINGLE).exists() or (index := _read_json(folder / _INDEX)) is None:
        return [_SINGLE]
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or any(Path(str(name)).name != name for name in shards.values()):
        raise SpecjaxError(f"{_INDEX} does not map weights to files beside it; fetch it again")
    return sorted(set(shards.values()))


def _is_whole(snapshot: Path) -> bool:
    with contextlib.suppress(SpecjaxError):
        kinds = ("config.json", *_weight_names(snapshot)), (ADAPTER_CONFIG, _ADAPTER)
        return any(all((snapshot / name).exists() for name in names) for names in kinds)
    return False


def public_name(name: str) -> str:
    """For files that get published: a hub id as it is, and a folder without the way to it."""
    path = os.path.abspath(os.path.expanduser(name))
    if not os.path.exists(path) and re.fullmatch(r"\w[\w.:-]*(/[\w.-]+)?(@.*)?", name):
        return name
    cached = re.search(r"/models--([^/]+)/snapshots/\w+$", path)
    return cached[1].replace("--", "/") if cached else re.split(r"[/\\]", path)[-1]


class ModelFiles:
    """`name` is a folder, `org/model` or `org/model@revision`: a branch, a tag or a commit."""

    def __init__(self, name: str) -> None:
        self.name, self._is_ahead = name, False
        self._failure: str | None = None  # why the hub could not be asked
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

    def _about(self, may_retry: bool) -> Json:
        """What `HfApi.model_info` asks, which has no retries."""
        url = f"{constants.ENDPOINT}/api/models/{self._repo}"
        url += f"/revision/{quote(self._revision, safe='')}" if self._revision else ""
        options: Json = {"headers": utils.build_hf_headers(), "timeout": constants.HF_HUB_ETAG_TIMEOUT}
        options |= {} if may_retry else {"retry_on_exceptions": (), "retry_on_status_codes": ()}
        response = utils.http_backoff("GET", url, max_retries=HUB_RETRIES, **options)
        utils.hf_raise_for_status(response)
        return response.json()

    def _fetch_small_files(self) -> Path:
        utils.validate_repo_id(self._repo)
        configs = "config.json", ADAPTER_CONFIG
        known = (try_to_load_from_cache(self._repo, name, revision=self._revision) for name in configs)
        cached = next((Path(path).parent for path in known if isinstance(path, str)), None)
        is_downloaded = cached is not None and _is_whole(cached)
        try:
            about = self._about(may_retry=not is_downloaded)
            commit, self._listed = about["sha"], {file["rfilename"] for file in about["siblings"]}
        except Exception as error:
            if cached is None:
                raise
            self._failure, self._listed = self._explained(error), set(os.listdir(cached))
            level = logging.WARNING if isinstance(error, errors.HfHubHTTPError) else logging.INFO
            log.log(level, "Using %s@%s, as it was last seen: %s", self._repo, cached.name, self._failure)
            return cached
        if not (names := self._listed.intersection(configs)):
            raise SpecjaxError("config.json is missing; give a model in the Hugging Face layout")
        # The config comes last, as the cache is known by it.
        with utils.disable_progress_bars():
            for name in [*sorted(set(filter(_is_small, self._listed)) - names), *sorted(names)]:
                path = hf_hub_download(self._repo, name, revision=commit)
        # The cache's branch stays at the weights that it has, until the new ones are in.
        self._is_ahead = cached is None or cached.name != commit
        if not is_downloaded:
            self._move_branch()
        return Path(path).parent

    def _move_branch(self) -> None:
        if self._is_ahead:
            config = "config.json" if "config.json" in self._listed else ADAPTER_CONFIG
            hf_hub_download(self._repo, config, revision=self._revision)
            self._is_ahead = False

    def _explained(self, error: BaseException) -> str:
        if isinstance(error, errors.LocalEntryNotFoundError):  # the library's wrapper of what went wrong
            error = error.__cause__ or error
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.GatedRepoError):
            remedy = f"ask for access at huggingface.co/{self._repo}, then run `hf auth login`"
            return f"the model is gated; {remedy}"
        if isinstance(error, errors.RevisionNotFoundError):
            remedy = "give a branch, a tag or a commit of that model"
            return f"the hub has no revision {self._revision!r}; {remedy}"
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            remedy = "check the spelling, or run `hf auth login` if it is private"
            return f"no such folder, and no such model on the hub; {remedy}"
        if status == 401:
            return "the hub refused the token (401); check HF_TOKEN, or run `hf auth login`"
        if status == 429:
            return "the hub limits how often it is asked (429); wait, or run `hf auth login` to raise that"
        remedy = "check the name, the network and the disk, or give a local folder"
        return f"could not be fetched from the hub ({brief(error)}); {remedy}"

    @contextlib.contextmanager
    def _hub_errors(self) -> Iterator[None]:
        try:
            yield
        except SpecjaxError:
            raise
        except Exception as error:  # the HTTP client's own errors share no base with the hub's
            raise SpecjaxError(self._explained(error)) from None

    def read_json(self, filename: str) -> Json | None:
        return _read_json(self.small_files().get(filename, self.folder / filename))

    def small_files(self) -> dict[str, Path]:
        paths = (path for pattern in (*_SMALL_FILES, _TEMPLATES) for path in self.folder.glob(pattern))
        return {path.relative_to(self.folder).as_posix(): path for path in paths if path.is_file()}

    @property
    def _present(self) -> set[str]:
        return set(os.listdir(self.folder)) if self._is_local else self._listed

    @property
    def is_adapter(self) -> bool:
        """With no whole weights beside it."""
        return self._present & {ADAPTER_CONFIG, _SINGLE, _INDEX} == {ADAPTER_CONFIG}

    @contextlib.contextmanager
    def in_plain_utf8(self) -> Iterator[Path]:
        """A folder of the small files without byte-order marks, which transformers cannot read."""
        paths = self.small_files()
        marked = set(filter(_is_marked, paths.values()))
        if not marked and all(path == self.folder / name for name, path in paths.items()):
            yield self.folder
            return
        with tempfile.TemporaryDirectory() as folder:
            for name, path in paths.items():
                content = path.read_bytes()
                plain = content.decode(json.detect_encoding(content)).encode() if path in marked else content
                copy = Path(folder, name)
                copy.parent.mkdir(exist_ok=True)
                copy.write_bytes(plain)
            yield Path(folder)

    def revision(self) -> str:
        """The hub's commit, or for a folder a hash of its config and all of its weights."""
        if not self._is_local:
            return self.folder.name
        return fingerprint(self.read_json("config.json"), self.weight_files())

    def weight_files(self) -> list[Path]:
        """Downloads them if need be."""
        names, present = [_ADAPTER] if self.is_adapter else _weight_names(self.folder), self._present
        if _MASK in present:
            raise SpecjaxError(
                f"{_MASK} changes this draft, and is a pickle, which can run code; use another draft"
            )
        for name in names:
            if (self.folder / name).exists():
                continue
            if self._failure:
                others = [f"{self._repo}@{x.name}" for x in self.folder.parent.iterdir() if _is_whole(x)]
                hint = f". Downloaded are: {', '.join(sorted(others))}" if others else ""
                raise SpecjaxError(f"{name} is not downloaded: {self._failure}{hint}")
            if self._is_local or name not in present:
                raise self._missing(name, present)
            log.info("Downloading %s of %s", name, self.name, extra={"download": True})
            with self._hub_errors():
                hf_hub_download(self._repo, name, revision=self.folder.name)
        with self._hub_errors():
            self._move_branch()
        return [self.folder / name for name in names]

    def _missing(self, name: str, present: set[str]) -> SpecjaxError:
        if name != _SINGLE or not fnmatch.filter(present, _PICKLES):
            return SpecjaxError(f"{name} is missing; give a model whose weights are saved as safetensors")
        folder = str(self.folder) if self._is_local else self._repo.replace("/", "--")
        command = f'python -c "{_CONVERTER}" {shlex.quote(folder)}'
        if not self._is_local:
            download = f"hf download {self._repo} --revision {self.folder.name} --local-dir {folder}"
            command = f"{download} && {command}"
        return SpecjaxError(
            "its weights are a pickle, which can run code; to get a folder that loads, "
            f"run this where torch and safetensors are installed: {command}"
        )
