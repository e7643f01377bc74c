"""Texts as tokens, and tokens as batches."""
