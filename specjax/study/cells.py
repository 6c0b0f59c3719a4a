"""One point of a sweep: a way to decode, under one workload."""

from typing import NamedTuple

CHOICE = ["draft", "verifier", "gamma"]  # what a user can pick
WORKLOAD = ["temperature", "batch_size", "concurrency", "rate"]  # what they are given
CELL = CHOICE + WORKLOAD
REQUEST = ["seed", "prompt_id", "turn"]  # with the cell, names a row of results
PLAIN = "none"
CONTROLLED = -1  # stands for gamma "auto", in columns of numbers
SELECTION, CONFIRMATION = "selection", "confirmation"


def gamma_name(gamma: int) -> int | str:
    return "auto" if gamma == CONTROLLED else gamma


class Cell(NamedTuple):
    draft: str
    verifier: str
    gamma: int
    temperature: float
    batch_size: int
    concurrency: int  # conversations under way at once, or 0 when they arrive at a rate
    rate: float  # conversations a second, or 0

    @property
    def baseline(self) -> "Cell":
        return self._replace(draft=PLAIN, verifier=PLAIN, gamma=0)

    @property
    def slots(self) -> int:
        return min(self.batch_size, self.concurrency or self.batch_size)

    def __str__(self) -> str:
        choice = (
            f"{self.draft}, {self.verifier}, gamma {gamma_name(self.gamma)}"
            if self.gamma
            else "plain decoding"
        )
        load = f"{self.rate:g} a second" if self.rate else f"concurrency {self.concurrency}"
        return f"{choice} at temperature {self.temperature:g}, batch {self.batch_size}, {load}"
