"""Lines up two dumps, and finds what changed in their operators, times and values."""
