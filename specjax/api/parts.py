"""From what the user gave for each part of the loop, to the part itself or a model's name."""

import difflib
import os
import re
from typing import TypeVar

from specjax.core.protocols import Drafter, Model, Policy, Processor, Verifier
from specjax.core.verifiers import VERIFIERS
from specjax.drafters.history import HistoryDrafter
from specjax.drafters.lookup import LookupDrafter
from specjax.engine.fixed_tree import Tree
from specjax.models.checkpoints.checkpoint import Checkpoint
from specjax.models.checkpoints.names import Name, OwnModel
from specjax.utils import user_code
from specjax.utils.errors import SpecjaxError
from specjax.utils.values import checked_gamma, checked_number, is_integer

AUTO, HISTORY = "auto", "history"
Part = TypeVar("Part")


def _own(key: str, given: object, kind: type[Part]) -> Part | None:
    """The part, if it was given as itself, `FILE.py:NAME` or `module:NAME`."""
    return found if isinstance(found := user_code.resolve(key, given, kind), kind) else None


def target(given: object) -> Checkpoint | Name:
    if (model := _own("target", given, Model)) is not None:
        return OwnModel(model, given if isinstance(given, str) else None)
    if not isinstance(given, str | os.PathLike | Checkpoint):
        raise SpecjaxError(f"{given!r:.80} does not name a model; give a hub id, a folder or a Model()")
    return given


def draft(given: object) -> Drafter | Checkpoint | Name | None:
    if (drafter := _own("draft", given, Drafter)) is not None:  # type: ignore[type-abstract]
        return drafter
    if isinstance(given, Model):
        raise SpecjaxError("draft is a Model; give specjax.ModelDrafter(model)")
    if not isinstance(given, str | os.PathLike | Checkpoint | None):
        raise SpecjaxError(f"draft is {given!r:.80}; give a model's name, 'lookup', a Drafter() or None")
    if isinstance(given, str) and not os.path.exists(given):
        for meant in difflib.get_close_matches(given.lower(), ["lookup", HISTORY, "self", "mtp"], cutoff=0.8):
            if given != meant:
                raise SpecjaxError(f"draft is {given!r}; did you mean {meant!r}?")
    if given in ("lookup", HISTORY):
        return LookupDrafter() if given == "lookup" else HistoryDrafter()
    return None if given == "none" else given


def lookup(given: object) -> bool | str:
    if isinstance(given, bool):
        return given
    known: dict[str, bool | str] = {"true": True, "false": False, HISTORY: HISTORY}
    if not isinstance(given, str) or given.lower() not in known:
        raise SpecjaxError(f"lookup is {given!r:.80}; give True, False or 'history'")
    return known[given.lower()]


def gamma(given: object) -> Policy | int | str:
    if isinstance(given, Tree):
        return given
    if isinstance(given, str) and re.match(r"tree(:\d|:?$|\()", given, re.IGNORECASE):
        return Tree.parse(given)
    if (policy := _own("gamma", given, Policy)) is None:  # type: ignore[type-abstract]
        return checked_gamma(given)
    longest = checked_number("the policy's max_gamma", policy.max_gamma, (True, 1, 64))
    if not isinstance(policy.widths, tuple | list | range):
        raise SpecjaxError(f"the policy's widths is {policy.widths!r:.80}; give a tuple of numbers")
    for width in policy.widths:
        checked_number("one of the policy's widths", width, (True, 0, longest))
    return policy


def verifier(given: object, is_controlled: bool) -> Verifier:
    if (own := _own("verifier", given, Verifier)) is not None:
        return own
    if not isinstance(given, str) or given not in (AUTO, *VERIFIERS):
        known = ", ".join(VERIFIERS)
        raise SpecjaxError(f"verifier is {given!r:.80}; give auto, {known}, FILE.py:NAME or a Verifier()")
    return VERIFIERS[verifier_name(given, is_controlled)]


def processors(given: object) -> tuple[Processor, ...]:
    found = []
    for each in given if isinstance(given, list | tuple) else [] if given is None else [given]:
        if (processor := _own("a processor", each, Processor)) is None:  # type: ignore[type-abstract]
            raise SpecjaxError(f"{each!r:.80} is not a processor; give FILE.py:NAME or a specjax.Processor")
        found.append(processor)
    return tuple(found)


def verifier_name(name: str, is_controlled: bool) -> str:
    """Under `coupled` a policy's choices cannot change a text, and drafts may be trees."""
    return name if name != AUTO else "coupled" if is_controlled else "block"


def is_controlled(gamma: Policy | int | str, draft: object) -> bool:
    """Could the drafts depend on other requests? A seed would then repeat its text only under `coupled`."""
    names = draft, getattr(draft, "inner_name", None)
    return not isinstance(gamma, int) or HISTORY in names or getattr(draft, "reads_history", False)


def require_trees(gamma: Policy | int | str, verifier: Verifier) -> None:
    if isinstance(gamma, Tree) and not verifier.takes_trees:
        raise SpecjaxError("gamma is a Tree, and this verifier takes chains; use the verifier 'coupled'")


def require_nothing_idle(gamma: Policy | int | str, verifier: Verifier) -> None:
    """With no draft, the user's own parts would be left out in silence."""
    is_built_in = any(verifier is each for each in VERIFIERS.values())
    if isinstance(gamma, Policy) or not is_built_in:
        kind, part = ("policy", gamma) if is_built_in else ("verifier", verifier)
        raise SpecjaxError(
            f"the {kind} {type(part).__name__} would never be called, as nothing drafts; "
            "give a draft, and a gamma that is not 0"
        )


def checked_taps(taps: object, target: Checkpoint) -> tuple[int, ...]:
    """Negative ones count from the end, where -1 is the last layer's output."""
    if not isinstance(taps, tuple | list | range) or not all(map(is_integer, taps)):
        raise SpecjaxError(f"taps is {taps!r:.80}; give a tuple of layers' numbers, like (2, 15)")
    layers = len(target.config.layers)
    if taps and not layers:
        raise SpecjaxError(
            f"{target.name!r} has no layers to tap; set `layers`, and give features in `forward`"
        )
    for tap in taps:
        if not -layers - 1 <= tap <= layers:
            raise SpecjaxError(
                f"the tap {tap} is out of range, as {target.name!r} has {layers} layers; "
                f"give taps from 0 to {layers}, or from {-layers - 1} to -1"
            )
    return tuple(map(int, taps))
