"""Holds any two tensors, or nests of them, to a tolerance: `compare`, `assert_close` and `validate`."""
