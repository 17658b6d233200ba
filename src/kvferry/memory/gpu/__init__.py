"""Memory on NVIDIA GPUs. Nothing here is loaded until a CUDA tensor is seen."""
