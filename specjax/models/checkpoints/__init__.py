"""Published models: their files, configs, tokenizers and weights."""
