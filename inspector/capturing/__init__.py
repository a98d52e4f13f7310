"""Runs a live PyTorch model, and writes a dump of it."""
