"""LiteRT's .tflite files, and its runtime."""
