"""Results made up for tests, so that the right figures are known."""

from pathlib import Path

import pandas as pd

from specjax.study.cells import Cell

STORED = Path(__file__).parent / "reference" / "run-v1"
CELL = Cell("small", "block", 4, 0.0, 1, 1, 0.0)
KEY = [*CELL.columns, "seed", "prompt_id", "turn"]


def request(cell, prompt_id, seconds, tokens=10, **changes):
    row = cell.columns | {"seed": 0, "prompt_id": prompt_id, "turn": 1, "error": None}
    row |= {"category": "a", "split": "selection", "new_tokens": tokens, "tokens": [0] * tokens}
    row |= {
        "rounds": 4,
        "plain_rounds": 0,
        "tau_tokens": tokens,
        "tau_rounds": 4,
        "proposed": 16,
        "accepted": 6,
        "scored": 20,
        "reached": 10,
        "overlap": 7.0,
    }
    row |= {"decode_seconds": seconds, "latency_seconds": seconds + 1, "busy_seconds": seconds + 1}
    return (
        row
        | {"first_token_seconds": 1.0, "prefill_seconds": 1.0, "memory_bytes": 5, "process_peak_bytes": 9}
        | changes
    )


def results(gains, first_id=1, **changes):
    """`gains` maps each cell to the speed-up on each prompt. Plain decoding always takes 10 seconds."""
    rows = {}
    for cell, own in gains.items():
        for prompt_id, gain in enumerate(own, first_id):
            rows[cell.baseline, prompt_id] = request(cell.baseline, prompt_id, 10.0, **changes)
            rows[cell, prompt_id] = request(cell, prompt_id, 10 / gain, **changes)
    return pd.DataFrame(rows.values())
