"""Claims a folder for one recipe, so that a run resumes only as itself."""

import json
from pathlib import Path
from typing import Any

from specjax.distill.results import DRAFT, FORMAT, MANIFEST, METRICS, RESULTS, read_manifest
from specjax.utils import files
from specjax.utils.errors import SpecjaxError

CHECKPOINTS, DATA = "checkpoints", "data"
ELSEWHERE = "in another --out, where data.folder can name this run's data"
_INPUTS = {"revisions": "other weights", "data_hash": "other data"}


def claim(folder: Path, inputs: dict[str, Any], environment: dict[str, Any]) -> None:
    """The caller holds the folder's lock."""
    inputs = json.loads(json.dumps(inputs))
    if not (folder / MANIFEST).exists():
        if any((folder / name).exists() for name in (CHECKPOINTS, METRICS, RESULTS, DRAFT, "tensorboard")):
            raise SpecjaxError(
                f"{str(folder)!r} holds files that this run would replace; choose another --out"
            )
        files.write_json(folder / MANIFEST, FORMAT | inputs | environment | {"resumed": []})
        return
    stored = read_manifest(folder)
    old, new = stored["config"], inputs["config"]
    causes = [
        f"{key} = {old[key]!r:.80}, not {new[key]!r:.80}" for key in new if old.get(key, new[key]) != new[key]
    ]
    causes += [cause for key, cause in _INPUTS.items() if stored.get(key) != inputs[key]]
    if causes:
        raise SpecjaxError(f"{str(folder)!r} holds a run with {causes[0]}; go on {ELSEWHERE}")
    if not (folder / RESULTS).exists():
        files.write_json(folder / MANIFEST, stored | {"resumed": [*stored.get("resumed", []), environment]})


def has_work_left(folder: Path) -> bool:
    """An ended run can write its draft again, but only from its checkpoints."""
    if not (folder / RESULTS).exists():
        return True
    if not (folder / DRAFT).exists() and not (folder / CHECKPOINTS).exists():
        raise SpecjaxError(
            f"the run in {str(folder)!r} has ended, and its draft and checkpoints are gone; train {ELSEWHERE}"
        )
    return not (folder / DRAFT).exists()
