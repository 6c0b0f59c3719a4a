"""A package's public names, each imported at its first use. JAX takes seconds, and many uses need none."""

import ast
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any


def exports(package: str, file: str) -> tuple[list[str], Callable[[str], Any]]:
    """Its `__all__` and `__getattr__`, from the imports in `__init__.pyi`, which type checkers read too."""
    lines = [x for x in ast.parse(Path(f"{file}i").read_bytes()).body if isinstance(x, ast.ImportFrom)]
    homes = {each.name: line.module for line in lines for each in line.names}

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name] or name}")
        return getattr(module, name) if homes[name] else module

    return sorted(homes), get
