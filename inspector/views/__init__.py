"""Frames in; text, figures and pages out."""
