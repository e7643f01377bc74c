"""Embedding texts, beside stock ONNX Runtime, fastembed and llama.cpp's server."""
