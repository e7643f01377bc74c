"""What clients and the service see of the planner. It imports neither ONNX nor ONNX Runtime."""
