"""Fuseline beside its peers on the CPU: `python -m benchmarks.cpu`."""
