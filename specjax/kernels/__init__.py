"""A model's operations on each kind of chip. Nothing outside this package asks which chip it is on."""
