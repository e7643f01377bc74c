"""The protobuf messages of the Open Inference Protocol, and of a model's config.pbtxt."""
