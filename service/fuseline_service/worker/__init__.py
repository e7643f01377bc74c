"""The child process that holds a model and runs its requests."""
