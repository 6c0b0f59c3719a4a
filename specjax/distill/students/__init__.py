"""What can be trained: a file for each kind."""
