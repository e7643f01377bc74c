"""The Open Inference Protocol over HTTP, with the extensions of Triton Inference Server."""
