"""Runs an ONNX model, or a program that is converted to one, on ONNX Runtime."""
