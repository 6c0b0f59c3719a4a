"""What the experiment scripts share."""

import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from specjax.cli.options import DEFAULT_DRAFT as DRAFT
from specjax.cli.options import DEFAULT_TARGET as TARGET

__all__ = ["DRAFT", "TARGET", "machine", "save_json"]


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
