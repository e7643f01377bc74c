"""Generating with SmolLM2 in int4, beside onnxruntime-genai and llama.cpp."""
