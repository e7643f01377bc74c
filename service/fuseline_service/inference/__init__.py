"""From a request to its answer: checks, the queue and the worker."""
