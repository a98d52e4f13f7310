"""Answers to questions about a dump, as DataFrames."""
