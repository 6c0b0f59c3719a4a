"""What a run's manifest says about its inputs, its code and its hardware."""

import hashlib
import inspect
import json
import os
import platform
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from types import CodeType
from typing import Any

import jax
import numpy as np

from specjax.core.protocols import Drafter, Verifier
from specjax.core.verifiers import VERIFIERS
from specjax.kernels.cpu import build
from specjax.kernels.protocols import Backend
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.study.bench import Bench
from specjax.utils import machine
from specjax.utils.files import digest

PACKAGE = Path(__file__).parents[1]
_PACKAGES = {"specjax", "jax", "jaxlib", "libtpu", "flax", "numpy", "scipy", "pandas"}
_PACKAGES |= {"transformers", "tokenizers"}


def inputs(bench: Bench) -> dict[str, Any]:
    """A run resumes only if none of this has changed."""
    experiment, tokenizer = bench.experiment, bench.target.tokenizer
    drafts = {name: bench.setups[name].draft for name in experiment.drafts if name != "lookup"}
    verifiers = {name: part for name, part in experiment.verifiers.items() if name not in VERIFIERS}
    parts = {experiment["target"]: bench.target} | drafts | verifiers
    return {
        "config": experiment.resolved,
        "revisions": {name: _revision(part) for name, part in parts.items()},
        "tokenizer_hash": tokenizer and digest([tokenizer.get_vocab(), tokenizer.chat_template]),
        "prompts_hash": digest([vars(each) for each in bench.conversations]),
    }


def _revision(part: Any) -> str:
    """A user's drafter or verifier is known by its code, and the numbers, text and arrays that it holds."""
    if isinstance(part, Checkpoint):
        return part.revision()
    classes = [each for each in type(part).__mro__ if each not in (*Drafter.__mro__, Verifier)]
    held = [
        (jax.tree_util.keystr(path), hashlib.sha256(np.asarray(leaf).tobytes()).hexdigest())
        for path, leaf in jax.tree.leaves_with_path({"params": getattr(part, "params", None)} | vars(part))
        if isinstance(leaf, str | int | float | np.generic | np.ndarray | jax.Array)
    ]
    return digest([list(map(_source, classes)), held])


def _source(kind: type) -> Any:
    try:
        return Path(inspect.getfile(kind)).read_text(errors="replace")
    except (OSError, TypeError):  # defined in a notebook
        members = {name: getattr(member, "__code__", member) for name, member in vars(kind).items()}
        return {
            name: _instructions(member)
            for name, member in members.items()
            if isinstance(member, CodeType | int | float | tuple) and name != "__firstlineno__"
        }


def _instructions(code: Any) -> Any:
    if not isinstance(code, CodeType):
        return sorted(map(repr, code)) if isinstance(code, frozenset) else code
    return [code.co_code, code.co_names, list(map(_instructions, code.co_consts))]


def environment(backend: Backend) -> dict[str, Any]:
    mesh = backend.mesh
    installed = {each.name.lower(): each.version for each in metadata.distributions() if each.name}
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "code": _code(),
        "packages": {"python": platform.python_version()}
        | {name: installed[name] for name in sorted(_PACKAGES & installed.keys())},
        "hardware": machine.describe()
        | {
            "device": mesh.devices.flat[0].device_kind,
            "mesh": dict(mesh.shape),
            "kernels": backend.name,
            "threads": build.thread_count(),
        },
    }


def _code() -> dict[str, Any]:
    def git(*arguments: str) -> str:
        return subprocess.check_output(
            ["git", "-C", PACKAGE, *arguments], text=True, stderr=subprocess.DEVNULL
        )

    sources = sorted(path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".h", ".cc"))
    code: dict[str, Any] = {"source_hash": digest([path.read_text() for path in sources])}
    try:
        git("ls-files", "--error-unmatch", "__init__.py")  # or it is installed inside some other repository
        return code | {
            "commit": git("rev-parse", "HEAD").strip(),
            "changed": bool(git("status", "-s", os.curdir)),
        }
    except (OSError, subprocess.CalledProcessError):
        origin = json.loads(metadata.distribution("specjax").read_text("direct_url.json") or "{}")
        return code | {"commit": origin.get("vcs_info", {}).get("commit_id"), "changed": None}
