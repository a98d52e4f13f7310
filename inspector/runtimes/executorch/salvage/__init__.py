"""Restores the tensors that a malformed dump leaves out: their bytes are in the buffer, and the graph has the rest."""
