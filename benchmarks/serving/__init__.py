"""Fuseline beside Triton Inference Server, over HTTP on loopback."""
