"""Sphinx's settings for `make docs`. The site's root is the README, so links work there as in a clone."""

import re
import tomllib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]

project = "specjax"
release = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = [".*", "build", "runs", "**/*.txt"]
myst_heading_anchors = 3
smartquotes = False
html_theme = "furo"
html_title = f"specjax {release}"
html_show_copyright = html_copy_source = html_use_index = False


def add_sidebar(app: Any, name: str, source: list[str]) -> None:
    """Each row of the README's table of pages is a section. A page that it leaves out fails the build."""
    for caption, row in re.findall(r"^\| (\w[\w ]*) \| (\[.*)", source[0], re.MULTILINE) * (name == root_doc):
        pages = "\n".join(re.findall(r"\(([\w/-]+)\.md\)", row))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n{pages}\n```\n"


def setup(app: Any) -> None:
    app.connect("source-read", add_sidebar)
