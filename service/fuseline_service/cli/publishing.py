"""Follows an upload until it serves, and deletes it if it fails or is interrupted."""

import time
from contextlib import suppress
from typing import NamedTuple

from fuseline_service.api.schemas import ModelView
from fuseline_service.cli.client import Client
from fuseline_service.cli.form import UploadForm
from fuseline_service.cli.progress import Status, status_line
from fuseline_service.errors import ServiceError

_POLL_SECONDS = 0.2
_WORTH_A_CHECK_BYTES = 16 << 20


class UploadOutcome(NamedTuple):
    view: ModelView
    new: bool


def publish(client: Client, form: UploadForm) -> UploadOutcome:
    """Uploads, then polls the build: that shows its stages, and proxies drop long requests."""
    # Asking first also keeps the files from a server that is not Fuseline.
    earlier = [
        n for each in client.models().models if each.name == form.name for n in each.versions
    ]
    if form.length > _WORTH_A_CHECK_BYTES:
        client.check_key()
    with status_line() as status:
        view = client.upload(form.stream(status.sent), form.headers)
        new = view.version not in earlier
        try:
            view = _built(client, view, status)
        except KeyboardInterrupt:
            raise ServiceError("interrupted", f"interrupted; {_fate(client, view, new)}") from None
        except ServiceError as error:
            if error.code != "no_service":
                raise
            note = f"the service had accepted version {view.version}, and will go on building it"
            raise ServiceError(error.code, f"{error}; {note}") from None
    if view.state == "failed":
        raise ServiceError("build_failed", f"{view.error} ({_fate(client, view, new)})")
    return UploadOutcome(view, new)


def _built(client: Client, view: ModelView, status: Status) -> ModelView:
    while view.state == "building":
        status.stage(view.stage or "building")
        time.sleep(_POLL_SECONDS)
        view = client.model(view.name, view.version)
    return view


def _fate(client: Client, view: ModelView, new: bool) -> str:
    """Removes the version, if this upload made it and it does not serve. Says what became of it."""
    with suppress(ServiceError):
        if new and client.model(view.name, view.version).state in ("building", "failed"):
            client.delete(view.name, view.version)
            return "the upload was removed"
    return f"version {view.version} stays in the service"
