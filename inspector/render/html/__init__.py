"""Cards for notebooks, and the report: what each part shows is decided in Python, and drawn by `scripts/`."""
