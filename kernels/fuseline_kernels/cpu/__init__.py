"""The CPU back end. Each module here writes the launches of the native kernel of its name."""
