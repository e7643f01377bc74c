"""Divides a semantic graph among the engines."""
