"""Plain JAX, with the cache laid out for a TPU."""
