"""Small ONNX-to-ONNX passes that put a model in the form that capture can read."""
