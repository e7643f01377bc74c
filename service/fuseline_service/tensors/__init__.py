"""Tensors as JSON, as raw bytes and in sample files."""
