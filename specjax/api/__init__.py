"""From names and prompts to a decoder and its requests, or to a plan."""
