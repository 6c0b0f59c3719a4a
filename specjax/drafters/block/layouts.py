from specjax.drafters.block.config import new_config  # noqa: F401
