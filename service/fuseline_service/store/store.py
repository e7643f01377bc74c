"""The store in the data directory, and the removal of what nothing refers to."""

import logging
from collections.abc import Mapping
from pathlib import Path

from fuseline_service.errors import ServiceError
from fuseline_service.store.caches import BuiltCache
from fuseline_service.store.catalog import Catalog
from fuseline_service.store.folder import Folder
from fuseline_service.store.format import ensure_format
from fuseline_service.store.holds import Holds
from fuseline_service.store.records import UploadManifest
from fuseline_service.store.uploads import Uploads

log = logging.getLogger(__name__)


class Store:
    """Its methods block, and may be called from several threads.

    A `mirror` holds copies from a shared store, so it keeps the files of built models alone.
    """

    def __init__(self, objects: Folder, *, mirror: bool = False) -> None:
        ensure_format(objects)
        self.objects = objects
        self.catalog = Catalog(objects)
        self.uploads = Uploads(objects)
        self.holds = Holds()
        self._mirror = mirror

    def keep(self, upload: UploadManifest, files: Mapping[str, Path]) -> None:
        """Store an upload that the caller holds. `files` is by digest."""
        # The lock waits for any sweep that began before the hold. Later sweeps read the listing to
        # see which files to spare.
        with self.holds.sweeping:
            self.uploads.put_listing(upload)
        self.uploads.put_files(files)

    def check_whole(self, digest: str) -> UploadManifest:
        """Raises unless all files of an upload that the caller holds are here and undamaged."""
        with self.holds.sweeping:
            upload = self.uploads.get(digest)
        self.uploads.check_whole(upload)
        return upload

    def sweep(self, cache: BuiltCache) -> None:
        if self.holds.everything:
            return
        with self.holds.sweeping:
            # Read the holds first: an upload that is released after this is in the catalog by then.
            held, _ = self.holds.current()
            models, faults = self.catalog.read()
            versions = [(m, n, v.recipe) for m in models for n, v in m.versions.items()]
            recorded = [recipe for *_, recipe in versions]
            serving = [recipe for model, number, recipe in versions if model.is_resident(number)]
            built = cache.sweep(None if faults else recorded, serving, held)
            vital = set() if self._mirror else {recipe.upload for recipe in recorded}
            live = held | built | vital
            for digest in list(live):
                try:
                    live |= self.uploads.get(digest).blobs()
                except ServiceError as fault:
                    if digest in vital:
                        faults.append(fault)
            if faults:  # any blob may belong to what can't be read
                log.warning("unused files are kept, because %s", faults[0])
            else:
                self.uploads.keep_only(live)
            self.objects.keep_reserve()
