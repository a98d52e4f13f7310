"""Answers that are more than one frame, and display themselves."""
