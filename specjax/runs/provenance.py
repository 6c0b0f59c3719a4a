"""What a run's manifest says about its code and its hardware."""

import json
import os
import platform
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import jax

from specjax.kernels.cpu import build
from specjax.kernels.protocols import Backend
from specjax.utils import machine
from specjax.utils.files import Json
from specjax.utils.paths import source_digest

PACKAGE = Path(__file__).parents[1]
_PACKAGES = {"specjax", "jax", "jaxlib", "libtpu", "flax", "numpy", "scipy", "pandas"}
_PACKAGES |= {"transformers", "tokenizers"}


def environment(backend: Backend) -> Json:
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
        }
        | ({"hosts": jax.process_count()} if jax.process_count() > 1 else {}),
    }


def _code() -> Json:
    def git(*arguments: str) -> str:
        return subprocess.check_output(
            ["git", "-C", PACKAGE, *arguments], text=True, stderr=subprocess.DEVNULL
        )

    code: Json = {"source_hash": f"sha256:{source_digest()}"}
    try:
        git("ls-files", "--error-unmatch", "__init__.py")  # or it is installed inside some other repository
        return code | {
            "commit": git("rev-parse", "HEAD").strip(),
            "changed": bool(git("status", "-s", os.curdir)),
        }
    except (OSError, subprocess.CalledProcessError):
        origin = json.loads(metadata.distribution("specjax").read_text("direct_url.json") or "{}")
        return code | {"commit": origin.get("vcs_info", {}).get("commit_id"), "changed": None}
