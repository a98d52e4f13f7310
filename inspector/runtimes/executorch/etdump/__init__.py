"""The ETDump: the events of a run, and the buffer that holds its tensors."""
