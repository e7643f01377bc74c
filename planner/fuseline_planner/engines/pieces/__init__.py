"""Parts of patterns that several engines match."""
