"""LiteRT, on the CPU or the GPU."""
