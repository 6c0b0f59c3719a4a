from specjax.models.checkpoints.checkpoint import read_config  # noqa: F401
