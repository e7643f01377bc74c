"""Which models and versions exist, and which of them are loaded."""
