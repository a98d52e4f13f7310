"""Jobs of several stages: validating and capturing live code, diffs, reports and batches."""
