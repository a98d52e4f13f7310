"""What runs live code."""
