"""A model's configuration in the form of Triton Inference Server, as in a config.pbtxt."""
