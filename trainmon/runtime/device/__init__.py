"""A GPU's own account of training: its time by CUDA events, and its health by NVML."""
