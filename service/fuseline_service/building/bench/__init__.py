"""A planned model beside stock ONNX Runtime, in a child process that may crash or be stopped."""
