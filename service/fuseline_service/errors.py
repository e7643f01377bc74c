"""The service's error, and the one map from an error's code to its HTTP status."""

import errno
import traceback
from collections.abc import Collection
from difflib import get_close_matches

from fuseline_planner.contract.errors import ClientError

_STATUS = {
    "invalid_request": 400,
    "invalid_name": 400,
    "invalid_input": 400,
    "invalid_options": 400,
    "invalid_sample": 400,
    "invalid_model_config": 400,
    "read_only": 400,
    "unsupported_feature": 400,
    "unsupported_task": 400,
    "context_length_exceeded": 400,
    "unauthorized": 401,
    "cross_origin": 403,
    "not_found": 404,
    "model_not_found": 404,
    "version_not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "request_too_large": 413,
    "text_too_long": 413,
    "response_too_large": 413,
    "upload_too_large": 413,
    "model_too_large": 413,
    "too_many_models": 413,
    "out_of_memory": 413,
    "build_limit": 413,
    "queue_full": 429,
    "overloaded": 429,
    "too_many_builds": 429,
    "internal_error": 500,
    "not_ready": 503,
    "worker_lost": 503,
    "damaged_store": 503,
    "store_unavailable": 503,
    "disk_full": 503,
    "too_many_open_files": 503,
    "deadline_exceeded": 504,
}
_FAULT_OF_THE_MODEL = 422


class ServiceError(Exception):
    """The message is a sentence that names the cause and, where there is one, the remedy."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    @property
    def status(self) -> int:
        return _STATUS.get(self.code, _FAULT_OF_THE_MODEL)

    @staticmethod
    def of(error: BaseException) -> "ServiceError":
        """What a client may be told of any exception."""
        if _out_of_descriptors(error):
            return ServiceError(
                "too_many_open_files",
                "the service has run out of file descriptors, of which each connection takes one;"
                " close idle connections and try again, or raise the hard limit (ulimit -Hn)",
            )
        if isinstance(error, ServiceError):
            return error
        if isinstance(error, ClientError):
            return ServiceError(error.code, str(error))
        if isinstance(error, MemoryError):
            return ServiceError("out_of_memory", "there is not enough memory for this")
        if isinstance(error, OSError) and is_full(error):
            return ServiceError("disk_full", "the disk is full; free some space and try again")
        return ServiceError(
            "internal_error",
            f"Fuseline failed with {type(error).__name__}, which is a bug; its log has the details",
        )


def free_frames(error: BaseException) -> None:
    """Free a failed request's inputs now, instead of at the next full garbage collection.

    An error that came through a future is in a cycle with the frames that hold them.
    """
    for raised in filter(None, (error, error.__context__)):
        traceback.clear_frames(raised.__traceback__)


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def _out_of_descriptors(error: BaseException | None) -> bool:
    """Also where another error, such as that of an unavailable store, was raised for it."""
    for _ in range(4):
        if error is None:
            break
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            return True
        error = error.__cause__ or (error.__context__ if error.__suppress_context__ else None)
    return False


def suggest(name: str, known: Collection[str]) -> str:
    """The end of a sentence about a name that is not among the known ones."""
    if nearest := get_close_matches(name[:200], known, n=1):
        return f"did you mean {nearest[0]!r}?"
    listed = ", ".join(repr(choice) for choice in list(known)[:10]) or "none"
    return f"there are: {listed}{', ...' if len(known) > 10 else ''}"
