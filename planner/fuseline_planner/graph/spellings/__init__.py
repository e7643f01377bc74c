"""Patterns of several operations, each raised to the one operation that it spells."""
