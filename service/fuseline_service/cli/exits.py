"""How a command reports failure: one sentence, and an exit status that a script can act on."""

import functools
import os
import sys
from collections.abc import Callable
from typing import NoReturn, ParamSpec

import typer

from fuseline_planner.contract.errors import ClientError
from fuseline_service.errors import ServiceError
from fuseline_service.logs import printable

P = ParamSpec("P")

# Any other error is 1, and Typer gives 2 for a misused command line.
_STATUS = {
    "check_failed": 3,
    "no_service": 4,
    "unauthorized": 5,
    "model_not_found": 6,
    "version_not_found": 6,
    "interrupted": 130,  # as a shell reports SIGINT
}
_CLOSED_PIPE = 141  # and SIGPIPE


def fail(code: str, sentence: str) -> NoReturn:
    print(f"error: {printable(sentence)}", file=sys.stderr)
    sys.exit(_STATUS.get(code, 1))


def without_tracebacks(command: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            try:
                command(*args, **kwargs)
            finally:
                _flush()
        except KeyboardInterrupt:
            fail("interrupted", "interrupted")
        except BrokenPipeError:
            sys.exit(_CLOSED_PIPE)  # the reader has what it wanted, as `head` does
        except (ServiceError, ClientError, OSError, typer.Exit):
            raise
        except Exception as error:
            if sys.flags.dev_mode:
                raise
            fail(
                "internal_error",
                f"Fuseline failed with {type(error).__name__} ({error}), which is a bug;"
                " set PYTHONDEVMODE=1 to see the traceback",
            )

    return run


def _flush() -> None:
    """Flushes standard output now, since a failure at the interpreter's exit can't be caught."""
    try:
        print(end="", flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        error.filename = "standard output"
        raise
