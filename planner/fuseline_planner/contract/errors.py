"""What can be wrong with what a client sent. Each message is a sentence for that client."""

from typing import ClassVar


def quoted(name: object) -> str:
    """A name from a client's file, fit for a message: short, and with no control characters."""
    text = str(name)
    return repr(text if len(text) <= 200 else f"{text[:200]}...")


class ClientError(Exception):
    code: ClassVar[str]


class ModelError(ClientError):
    """The upload can't be built."""

    code = "invalid_model"


class MissingData(ModelError):
    """An external data file is absent or too short."""

    code = "missing_data"


class UnsupportedModel(ModelError):
    """The model may be valid, but ONNX Runtime can't run it."""

    code = "unsupported_model"


class ModelTooLarge(ModelError):
    code = "model_too_large"


class InvalidOptions(ModelError):
    code = "invalid_options"


class InvalidCompanion(ModelError):
    """A file that came with the model, such as its tokenizer, is damaged or is another model's."""

    code = "invalid_file"


class InvalidSample(ModelError):
    code = "invalid_sample"


class InvalidInput(ClientError):
    """The source model itself can't run the request."""

    code = "invalid_input"


class OutOfMemory(ClientError):
    """The tensors that a request needs do not fit."""

    code = "out_of_memory"


class Terminated(ClientError):
    """The run was stopped from outside, as at a deadline."""

    code = "deadline_exceeded"


class DeviceLost(RuntimeError):
    """A fault has poisoned this process's CUDA context; only a new process can use the device."""
