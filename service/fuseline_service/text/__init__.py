"""Tokenises and batches texts, renders chat templates, and decodes generated tokens."""
