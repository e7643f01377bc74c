"""The files of versions in a shared store, and their removal while others upload.

Each version has a deposit of its own, under a name that is never used again. Its uploader claims
the name in the model's record, writes the files, and turns the claim into a version only if the
claim is still there. So a deposit that exists, and is then missing from the record, can never be
in a version: deleting it is safe however late that happens, and whatever the clocks say.
"""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from fuseline_service.errors import ServiceError
from fuseline_service.store.catalog import Catalog
from fuseline_service.store.objects import Objects
from fuseline_service.store.records import Model, name_digest
from fuseline_service.store.uploads import BLOBS, Blobs

_CLAIM_SECONDS = 24 * 3600  # after which a claim's replica is taken to be gone for good


def prefix_of(name: str, deposit: str | None) -> str:
    """A version with no deposit came with a store that was copied from a data directory."""
    return f"uploads/{name_digest(name)}/{deposit}" if deposit else BLOBS


class Deposits:
    def __init__(self, objects: Objects, catalog: Catalog, replica: str) -> None:
        self._objects = objects
        self._catalog = catalog
        self._replica = replica
        self._arriving: set[str] = set()

    @contextmanager
    def new(self) -> Iterator[str]:
        """A name to claim. Once the block ends, a sweep drops any claim that is left."""
        self._arriving.add(deposit := f"{self._replica}-{uuid.uuid4().hex}")
        try:
            yield deposit
        finally:
            self._arriving.remove(deposit)

    def claim(self, name: str, deposit: str) -> None:
        self._catalog.update(name, lambda model: model.claims.setdefault(deposit, int(time.time())))

    def sweep(self, name: str) -> None:
        stored = self._objects.keys(f"uploads/{name_digest(name)}")  # before the record is read
        model, _ = self._catalog.update(name, self._drop_stale_claims)
        if not model.revision:  # the record is lost, and may yet be restored
            return
        wanted = {*model.claims, *(version.deposit for version in model.versions.values())}
        self._objects.delete(*(key for key in stored if key.split("/")[2] not in wanted))

    def sweep_imported(self) -> None:
        """No new version refers to `blobs`, so what is unused there is garbage for good."""
        if not self._objects.keys(BLOBS):
            return
        (models, faults), imported = self._catalog.read(), Blobs(self._objects)
        live = {v.recipe.upload for m in models for v in m.versions.values() if not v.deposit}
        try:
            live.update(*[imported.get(digest).blobs() for digest in live])
        except ServiceError:
            return
        if models and not faults:
            imported.keep_only(live)

    def _drop_stale_claims(self, model: Model) -> None:
        for deposit, since in list(model.claims.items()):
            given_up = deposit.startswith(f"{self._replica}-") and deposit not in self._arriving
            if given_up or time.time() - since > _CLAIM_SECONDS:
                del model.claims[deposit]
