"""Frames in; text, figures, pages and exports out. Nothing here judges or replays."""
