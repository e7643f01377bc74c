"""For each kind of problem: its tensors' formats, its configurations and its launches."""
