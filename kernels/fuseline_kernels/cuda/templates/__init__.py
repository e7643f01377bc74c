"""A template for each kernel: its tensors' formats, its configurations and its launches."""
