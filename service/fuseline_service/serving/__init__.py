"""The service's side of inference: the batch queue and the worker pool."""
