"""Reads the JSON file of ONNX Runtime's profiler."""
