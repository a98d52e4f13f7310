"""Reads ONNX files as graphs, and writes graphs as ONNX. Only `facts` and `nodes` work without the onnx package."""
