"""Child processes, and the messages that pass between them and the service."""
