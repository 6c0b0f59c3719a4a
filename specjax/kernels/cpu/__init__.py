"""Our C++ kernels, for one CPU device."""
