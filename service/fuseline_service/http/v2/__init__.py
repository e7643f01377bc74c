"""The Open Inference Protocol over HTTP, with the extensions that Triton's client speaks."""
