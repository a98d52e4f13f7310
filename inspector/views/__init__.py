"""Frames in; text and figures out."""
