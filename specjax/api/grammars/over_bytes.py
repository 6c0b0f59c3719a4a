"""A program: reads a regex, and writes the count of states and the edges of its automaton over bytes.

outlines-core can take any time and memory for that, and cannot be interrupted. A process can be limited.
"""

import contextlib
import itertools
import json
import resource
import sys

from outlines_core import Index, Vocabulary

SECONDS, MEMORY = 4, 2 << 30
END = 256  # the symbol after the bytes
INVALID, TOO_LARGE = 3, 4  # exit statuses


def main() -> None:
    for kind, most in (resource.RLIMIT_CPU, SECONDS), (resource.RLIMIT_AS, MEMORY), (resource.RLIMIT_CORE, 0):
        with contextlib.suppress(ValueError, OSError):  # a lower limit stands
            resource.setrlimit(kind, (most, most))
    regex, most_states = json.load(sys.stdin)
    # Without the anchor, "a|ab" would end at its first match. And the anchor may not stand at the start,
    # so a byte does. The library also builds a search from every place where that byte comes, so it is a NUL.
    try:
        index = Index(rf"\x00(?:{regex})\z", Vocabulary(END, {bytes([x]): [x] for x in range(END)}))
    except ValueError:
        sys.exit(INVALID)
    moves = index.get_transitions()
    start = moves.pop(index.get_initial_state())[0]
    numbers = {state: number for number, state in enumerate([start, *sorted(moves.keys() - {start})])}
    if len(numbers) > most_states:
        sys.exit(TOO_LARGE)
    found = ((numbers[x], byte, numbers[y]) for x in moves for byte, y in moves[x].items() if y in numbers)
    edges = list(itertools.chain.from_iterable(found))
    print(json.dumps([len(numbers), edges]))  # `dump` is many times slower


if __name__ == "__main__":
    main()
