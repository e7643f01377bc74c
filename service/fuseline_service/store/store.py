"""The store as a whole: its format, and the removal of what no version refers to."""

import logging
import threading
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from fuseline_service.errors import ServiceError
from fuseline_service.store.caches import keep_only_built_from
from fuseline_service.store.catalog import Catalog
from fuseline_service.store.folder import Folder
from fuseline_service.store.records import FORMAT, Record, Upload, digest_of
from fuseline_service.store.uploads import Uploads

log = logging.getLogger(__name__)


class Store:
    """Its methods block, and may be called from several threads."""

    def __init__(self, objects: Folder) -> None:
        _check_format(objects)
        self.objects = objects
        self.catalog = Catalog(objects)
        self.uploads = Uploads(objects)
        self._held: Counter[str] = Counter()
        self._sweeping = threading.Lock()

    def hold(self, upload: Upload, files: Mapping[str, Path]) -> str:
        """Store an upload and shield it from `sweep` until `release`. Returns its digest."""
        with self._sweeping:
            self._held.update(_digests(upload))
        self.uploads.put(upload, files)
        return digest_of(upload.encode())

    def release(self, upload: Upload) -> None:
        with self._sweeping:
            self._held -= Counter(_digests(upload))

    def sweep(self) -> None:
        with self._sweeping:
            models, faults = self.catalog.read()
            live = {version.recipe.upload for m in models for version in m.versions.values()}
            for digest in list(live):
                try:
                    live |= self.uploads.get(digest).blobs()
                except ServiceError as fault:
                    faults.append(fault)
            # Any blob may belong to the record that can't be read.
            if faults:
                log.warning("unused files are kept, because %s", faults[0])
                return
            live.update(self._held)
            self.uploads.keep_only(live)
            keep_only_built_from(self.objects, live)


def _digests(upload: Upload) -> set[str]:
    return {digest_of(upload.encode()), *upload.blobs()}


def _check_format(objects: Folder) -> None:
    objects.replace("format.json", None, Record().encode())
    try:
        found = Record.model_validate_json(objects.get("format.json") or b"").format
    except ValidationError:
        raise ServiceError("damaged_store", "the store's format.json is damaged") from None
    if found != FORMAT:
        raise ServiceError(
            "damaged_store",
            f"the store has format {found}, and this release reads format {FORMAT};"
            " upgrade Fuseline or use another --data-dir",
        )
