"""The loop's compiled programs, and the host's work around them."""
