"""Embedding, reranking and classifying, whichever protocol asks for them."""
