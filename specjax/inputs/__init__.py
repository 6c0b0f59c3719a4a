"""Users' files: prompts, conversations, configs and their overrides."""
