"""What both transports read alike in a request, and what both refuse."""

from fuseline_service.errors import ServiceError

MAX_AXES = 32
NO_SHARED_MEMORY = "shared memory is not supported; send tensors in the request, as binary data"
NO_TRACE_SETTINGS = "trace settings are not supported; set tracing with the OTEL_ variables"
NO_LOG_SETTINGS = "logging settings are not supported; the service logs to standard error"
# These are accepted only as 0, false or empty, which asks for nothing.
UNSUPPORTED_IF_SET = ("sequence_id", "sequence_start", "sequence_end")


def parse_version(text: str | None) -> int | None:
    if not text:
        return None
    if not (text.isdecimal() and len(text) < 20):
        raise ServiceError("version_not_found", f"a version is a number, not {text[:200]!r}")
    return int(text)


def unsupported_parameter(parameter: str) -> ServiceError:
    if parameter.startswith("shared_memory"):
        message = NO_SHARED_MEMORY
    elif parameter.startswith("sequence"):
        message = "sequences are not supported; pass the state as inputs and outputs"
    else:
        message = f"the parameter {parameter[:200]!r} is not supported; leave it out"
    return ServiceError("unsupported_feature", message)


def check_content_type(content_type: object) -> None:
    """MLServer's clients name the Python type that they had, such as "np". That changes nothing."""
    if content_type == "base64":  # but with this the model would be given the encoded text
        message = "the content_type 'base64' is not supported; send the strings themselves"
        raise ServiceError("unsupported_feature", message)


def wrong_datatype(name: str, given: str, wanted: str) -> ServiceError:
    message = f"input {name!r} is {wanted} in the model, not {given[:200]}"
    return ServiceError("invalid_input", message)
