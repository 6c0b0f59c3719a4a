from hypothesis import given
from hypothesis import strategies as st

from specjax.utils.paths import is_intact, seal


@given(st.binary(min_size=1), st.data())
def test_a_cached_file_is_intact_only_as_it_was_sealed(tmp_path, content, data):
    (path := tmp_path / "library.so").write_bytes(content)
    seal(path)
    assert is_intact(path)
    at = data.draw(st.integers(0, len(content) - 1))
    for damaged in (content[:at], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]):
        path.write_bytes(damaged)
        assert not is_intact(path)
    path.unlink()
    assert not is_intact(path)
