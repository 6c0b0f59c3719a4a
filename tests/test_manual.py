"""What the manual makes from the code and the results. `make docs` checks its links."""

import re
from pathlib import Path

import pytest

from docs import draw_pictures, write_reference
from specjax.inputs.schema import Config

ROOT = Path(__file__).parents[1]


def test_the_reference_is_up_to_date():
    stored = {path.stem: path.read_text() for path in write_reference.FOLDER.iterdir()}
    assert stored == write_reference.pages(), "run `make reference`"


def test_a_key_that_is_not_described_is_refused():
    class Options(Config):
        """Of a test.

        Attributes:
            told: It is described.
        """

        told: int = 0
        untold: int = 0

    with pytest.raises(ValueError, match="untold"):
        list(write_reference.keys("", Options))


def test_the_pages_that_other_files_name_exist():
    patterns = "specjax/**/*.py", "tests/**/*.py", "configs/*.py", "experiments/*.py", "notebooks/*.ipynb"
    text = "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    named = set(re.findall(r"docs/[\w/-]+\.(?:md|svg)", text))
    assert named and [page for page in named if not (ROOT / page).is_file()] == []


@pytest.mark.exhaustive
def test_every_picture_is_drawn_from_what_is_stored(tmp_path):
    draw_pictures.draw(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in ROOT.glob("docs/pictures/*")}
