"""Runs a record's graph on torch operators."""
