"""Where and when a run happens: the process that writes it, its date, its code and its hardware."""

import contextlib
import json
import os
import platform
import subprocess
from collections.abc import Iterator
from datetime import UTC, date, datetime
from importlib import metadata
from pathlib import Path

import jax

from specjax.engine import hosts
from specjax.kernels.cpu import build
from specjax.kernels.xla.backend import Backend
from specjax.utils import files, machine
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json
from specjax.utils.paths import source_digest

PACKAGE = Path(__file__).parents[1]
_PACKAGES = {"specjax", "jax", "jaxlib", "libtpu", "flax", "numpy", "scipy", "pandas"}
_PACKAGES |= {"transformers", "tokenizers"}


@contextlib.contextmanager
def sole_writer(folder: Path, option: str = "--out") -> Iterator[None]:
    """Process 0 makes the folder and holds its lock. If it cannot, every process raises."""
    with contextlib.ExitStack() as held:
        hosts.on_first(lambda: held.enter_context(files.sole_writer(folder, option)))
        yield


def date_of(*records: Path) -> str:
    """The ISO date of the first of these JSON files that exists, or else today's. Every host must call it.

    Some chat templates write the date. A run fixes it, or its prompts would change at midnight.
    """
    return hosts.on_first(lambda: next(map(_recorded, filter(Path.is_file, records)), str(date.today())))


def _recorded(path: Path) -> str:
    """A file from before dates were recorded tells when it was begun."""
    record = files.read_json(path)
    try:
        if "date" in record:
            return str(date.fromisoformat(record["date"]))
        if "started" in record:
            return str(datetime.fromisoformat(record["started"]).astimezone().date())
    except (TypeError, ValueError):
        raise SpecjaxError(f"{str(path)!r} has a date that is not YYYY-MM-DD; restore it") from None
    return str(date.fromtimestamp(path.stat().st_mtime))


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
