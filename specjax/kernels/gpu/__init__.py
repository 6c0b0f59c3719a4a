"""Our Pallas kernels, for NVIDIA cards from Ampere on. On a CPU they run in Pallas' interpreter."""
