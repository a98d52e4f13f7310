"""Whether the device computed what the model says."""
