"""Converts a program to ONNX, and runs it on ONNX Runtime."""
