from specjax.models.checkpoints.tokenization import have_same_ids, token_bytes  # noqa: F401
