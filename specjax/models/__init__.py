"""One decoder for every supported family, and its way from a checkpoint to the devices."""
