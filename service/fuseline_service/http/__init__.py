"""The HTTP API: thin routes over the registry and the inference path."""
