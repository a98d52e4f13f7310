"""A .tflite file as a model."""
