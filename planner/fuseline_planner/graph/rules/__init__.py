"""How each ONNX operator is read: as arithmetic that disappears, as a view, or as an operation."""
