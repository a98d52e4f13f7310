"""Ties a run's instructions to the nodes and values of a graph."""
