"""Plain JAX, which runs on any chip and any mesh."""
