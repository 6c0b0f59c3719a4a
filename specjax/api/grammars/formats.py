"""The usual spellings of JSON Schema's string formats. outlines-core's own let invalid values through."""

from typing import NamedTuple


class Format(NamedTuple):
    regex: str
    shortest: int  # characters
    longest: int


_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DATE = f"(?:[1-9][0-9]{{3}}-(?:{_DAY})|(?:[1-9][0-9]{_FOURS}|(?:[2468][048]|[13579][26])00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,6}})?(?:Z|[+-]{_CLOCK})"
_HEX, _BYTE = "[0-9a-f]", "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HOST = r"(?:[a-z0-9]{1,20}(?:-[a-z0-9]{1,20})?\.){1,3}[a-z]{2,12}"

FORMATS = {
    "date": Format(_DATE, 10, 10),
    "time": Format(_TIME, 9, 21),
    "date-time": Format(f"{_DATE}T{_TIME}", 20, 32),
    "uuid": Format(f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}", 36, 36),
    "uuid4": Format(f"{_HEX}{{8}}-{_HEX}{{4}}-4{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}", 36, 36),
    "ipv4": Format(rf"{_BYTE}(?:\.{_BYTE}){{3}}", 7, 15),
    "hostname": Format(_HOST, 4, 138),
    "email": Format(f"[A-Za-z0-9]{{1,20}}(?:[._+-][A-Za-z0-9]{{1,20}}){{0,2}}@{_HOST}", 6, 201),
    "uri": Format(f"https?://{_HOST}(?:/[A-Za-z0-9._~/?=&+-]{{0,100}})?", 11, 247),
}
