"""What the GPU's and the TPU's kernels share: their place on a mesh, their checks and their tuning."""
