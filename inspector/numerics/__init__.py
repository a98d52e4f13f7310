"""Metrics and tolerances: arithmetic on tensors, with no knowledge of dumps."""
