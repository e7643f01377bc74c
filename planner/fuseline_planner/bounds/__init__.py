"""The sizes and indices that a model can take, and what to tell a client that sends others."""
