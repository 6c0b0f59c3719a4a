"""The five stages of a round, and the protocols of their parts."""
