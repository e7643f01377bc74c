"""The log, on standard error: lines of text, or one JSON object a line."""

import json
import logging
import os
import re
import secrets
from contextvars import ContextVar
from datetime import UTC, datetime

_FORMAT = "FUSELINE_LOG_FORMAT"
_USABLE_ID = re.compile(r"[A-Za-z0-9_.:=+/-]{1,128}")

# It holds one id while a request lasts. Tasks that the request starts inherit the list, and may
# outlive it.
request_ids: ContextVar[list[str]] = ContextVar("request_ids")


def start_log(form: str | None = None) -> None:
    """A child process gives no form, and gets its parent's."""
    if form:
        os.environ[_FORMAT] = form
    handler = logging.StreamHandler()
    text = _Text("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_Json() if os.environ.get(_FORMAT) == "json" else text)
    logging.basicConfig(level=logging.INFO if form else logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)


def begin_request(offered_id: str) -> list[str]:
    """Give this task's log lines the client's id, or a new one, until the result is cleared."""
    ids = [offered_id if _USABLE_ID.fullmatch(offered_id) else secrets.token_hex(8)]
    request_ids.set(ids)
    return ids


class _Text(logging.Formatter):
    """Escapes control characters, so that a name in a model can't forge a line of the log."""

    def format(self, record: logging.LogRecord) -> str:
        record.msg, record.args = printable(record.getMessage()), None
        return "\n    ".join(map(printable, super().format(record).split("\n")))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if ids := request_ids.get(None):
            entry["request_id"] = ids[0]
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def printable(text: str) -> str:
    """Control characters as escapes."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
