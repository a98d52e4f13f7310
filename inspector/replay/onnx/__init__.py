"""Computes ONNX's operators. Each function takes a node's inputs by position, and its attributes as keywords."""
