"""Small ONNX-to-ONNX passes that bring a file's meaning into the open, before capture."""
