"""PyTorch's modules and exported programs."""
