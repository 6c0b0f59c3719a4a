"""What is known of a chip without having one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    memory: float  # bytes
    bandwidth: float  # bytes a second, nominal
    usable_memory: float  # what the runtime lets programs have
