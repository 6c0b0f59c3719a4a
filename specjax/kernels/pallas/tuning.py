"""Lets the chip choose among a kernel's tilings, and keeps its choice in the cache."""

import hashlib
import logging
import math
import time
import timeit
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from specjax.core.protocols import PyTree
from specjax.utils import files
from specjax.utils.errors import SpecjaxError, brief
from specjax.utils.paths import cache_folder, source_digest

log = logging.getLogger(__name__)

SECONDS = 50.0  # for all kernels together. The tiling that is being timed when they run out is finished
MARGIN = 0.97  # another tiling must take less than this share of the best time so far
UNCACHED_BYTES = 2**28  # more than a chip's caches hold, so that inputs come from memory, as in decoding
MOST_COPIES = 8


def seconds_for(call: Callable[[], PyTree]) -> float:
    return min(timeit.repeat(lambda: jax.block_until_ready([call() for _ in range(4)]), number=1, repeat=5))


@dataclass
class Tuner:
    seconds_left: float = SECONDS
    timings: dict[str, list[float]] = field(default_factory=dict)  # of each tiling, by kernel and case

    def choose(
        self, key: tuple, device: jax.Device, program: Callable[[int], Callable], inputs: tuple, choices: int
    ) -> int:
        """Variant 0 is the rule's. Another is taken only if it is faster, and gives the very same bits."""
        if choices == 1:
            return 0
        made_by = source_digest(), jax.__version__, device.device_kind, device.client.platform_version
        path = cache_folder("tilings") / hashlib.sha256(repr((made_by, key)).encode()).hexdigest()
        with suppress(OSError, ValueError):
            return range(choices).index(int(path.read_text()))
        best = self._fastest(repr(key), program, inputs, choices) if self.seconds_left > 0 else 0
        with suppress(SpecjaxError):  # a cache that cannot be written only costs the next process time
            files.write_atomically(path, str(best))
        return best

    def _fastest(self, name: str, program: Callable[[int], Callable], inputs: tuple, choices: int) -> int:
        started, size = time.monotonic(), sum(leaf.nbytes for leaf in jax.tree.leaves(inputs))
        others = min(UNCACHED_BYTES // size, MOST_COPIES - 1)
        copies = [inputs, *(jax.tree.map(jnp.copy, inputs) for _ in range(others))]

        def timed(variant: int) -> tuple[float, list[bytes]]:
            run = jax.jit(lambda copies: [program(variant)(*each) for each in copies])
            bits = [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(run(copies)[0])]
            return seconds_for(lambda: run(copies)), bits

        (rule, expected), best = timed(0), 0
        times = self.timings[name] = [rule]
        for variant in range(1, choices):
            if time.monotonic() - started > self.seconds_left:
                break
            try:
                seconds, bits = timed(variant)
            except Exception as error:  # it may need more on-chip memory than this chip has
                log.info("Tiling %d does not run: %s", variant, brief(error))
                seconds, bits = math.inf, expected
            times.append(seconds if bits == expected else math.inf)
            best = variant if times[-1] < MARGIN * times[best] else best
        self.seconds_left -= time.monotonic() - started
        return best
