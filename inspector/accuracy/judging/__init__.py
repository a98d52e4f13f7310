"""Judges each output on the inputs that the device really had. docs/allowed-error.md has the method."""
