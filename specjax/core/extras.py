"""What a request may ask of the loop beyond the default. Each is left out of a program that lacks it."""

from typing import NamedTuple


class Extras(NamedTuple):
    logprobs: int = -1  # how many of the likeliest tokens are recorded too; -1 for no log-probabilities
    adjusts: bool = False  # `processors.Adjuster`
    table_size: int = 0  # of `grammars.Grammar`

    def covering(self, *others: "Extras") -> "Extras":
        return Extras(*(max(values) for values in zip(self, *others, strict=True)))  # type: ignore[arg-type]


NO_EXTRAS = Extras()
