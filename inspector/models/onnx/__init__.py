"""An .onnx file as a Model. It is imported only once the onnx package is known to be there."""
