"""Files to bytes and tensors, and back, with no knowledge of any runtime."""
