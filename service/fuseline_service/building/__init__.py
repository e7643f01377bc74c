"""From an upload to a built model, in a child process under limits."""
