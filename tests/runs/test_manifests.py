import pytest

from specjax import SpecjaxError
from specjax.runs.manifests import MANIFEST, RunFormat
from specjax.utils import files

FORMAT = RunFormat("test", 1, "test", (), {})


def test_a_stored_word_for_none_resumes_as_none(tmp_path):
    files.write_json(tmp_path / MANIFEST, FORMAT.claim(tmp_path, {"config": {"size": "none"}}, {}))
    assert FORMAT.claim(tmp_path, {"config": {"size": None}}, {})["resumed"] == [{}]
    with pytest.raises(SpecjaxError, match="size = 'none', not 3"):
        FORMAT.claim(tmp_path, {"config": {"size": 3}}, {})
