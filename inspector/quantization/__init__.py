"""What quantization costs: the float model behind a quantized graph, and each quantizer's share of the error."""
