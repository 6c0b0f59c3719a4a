"""What experiments and distillations share."""
