"""What each backend's own events mean. A backend is one file with a `BACKEND`, listed in registry.py."""
