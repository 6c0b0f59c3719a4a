"""Some chat templates write today's date. A run fixes it, or its prompts would change at midnight."""

from datetime import date, datetime
from pathlib import Path

from specjax.engine import hosts
from specjax.utils import files
from specjax.utils.errors import SpecjaxError


def date_of(*records: Path) -> str:
    """The ISO date of the first of these JSON files that exists, or else today's. Every host must call it."""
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
