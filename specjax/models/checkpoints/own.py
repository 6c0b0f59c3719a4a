from specjax.models.checkpoints.names import OwnModel  # noqa: F401
