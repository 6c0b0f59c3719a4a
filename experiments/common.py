"""What the experiment scripts share."""

import json
import os
import platform
import re
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from specjax.defaults import DEFAULT_DRAFT as DRAFT
from specjax.defaults import DEFAULT_TARGET as TARGET
from specjax.drafters.none import NoDrafter
from specjax.loop import Loop
from specjax.verifiers import VERIFIERS

__all__ = ["DRAFT", "TARGET", "machine", "save_json", "without_draft"]


def without_draft(loop: Loop) -> Loop:
    """The loop that `load(target)` gives, without a second copy of the weights."""
    return replace(loop, drafter=NoDrafter(), verifier=VERIFIERS["coupled"], width=0)


def machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", cpuinfo)
    return {
        "processor": name[1] if name else platform.processor(),
        "cores": os.cpu_count(),
        "avx512_bf16": "avx512_bf16" in cpuinfo,
        "jax": version("jax"),
    }


def save_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(value, indent=1) + "\n")
    partial.replace(path)
