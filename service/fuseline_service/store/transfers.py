"""Moving a version's files and plans between the shared store and this replica's mirror."""

from contextlib import suppress
from pathlib import Path

from fuseline_service.errors import ServiceError
from fuseline_service.store.catalog import Catalog
from fuseline_service.store.deposits import prefix_of
from fuseline_service.store.objects import Objects, side_by_side
from fuseline_service.store.records import BuildRecipe, digest_of
from fuseline_service.store.store import Store
from fuseline_service.store.uploads import Blobs

_KEY_LENGTH = 64


class Transfers:
    """The caller holds the upload in the mirror."""

    def __init__(self, objects: Objects, catalog: Catalog, mirror: Store) -> None:
        self._objects = objects
        self._catalog = catalog
        self._mirror = mirror

    def send(self, digest: str, prefix: str) -> None:
        upload, shared = self._mirror.uploads.get(digest), Blobs(self._objects, prefix)
        shared.put_files(self._mirror.uploads.paths(upload))
        shared.put_listing(upload)

    def fetch(self, digest: str, scratch: Path) -> None:
        """Copies an upload into the mirror, from any version that has an undamaged copy."""
        fault = ServiceError("version_not_found", "this version was deleted")
        for model in self._catalog.read()[0]:
            for version in model.versions.values():
                if version.recipe.upload == digest:
                    try:
                        return self._fetch(digest, prefix_of(model.name, version.deposit), scratch)
                    except ServiceError as error:
                        if error.code != "damaged_store":
                            raise
                        fault = error
        raise fault

    def send_plan(self, prefix: str, target_key: str, key: str, plan: bytes) -> None:
        """`key` is the plan cache's, which only a replica that has read the model can know."""
        self._objects.put(_plan_key(prefix, target_key), key.encode() + plan)

    def fetch_plan(self, recipe: BuildRecipe, target_key: str) -> tuple[str, bytes] | None:
        """The planner checks what this returns, as it does any entry of its cache."""
        for prefix in self.prefixes_of(recipe):
            if stored := self._objects.get(_plan_key(prefix, target_key)):
                with suppress(UnicodeError):
                    return stored[:_KEY_LENGTH].decode(), stored[_KEY_LENGTH:]
        return None

    def prefixes_of(self, recipe: BuildRecipe) -> list[str]:
        return [
            prefix_of(model.name, version.deposit)
            for model in self._catalog.read()[0]
            for version in model.versions.values()
            if version.deposit and version.recipe.key() == recipe.key()
        ]

    def _fetch(self, digest: str, prefix: str, scratch: Path) -> None:
        shared = Blobs(self._objects, prefix)
        upload = shared.get(digest)
        self._mirror.keep(upload, {})
        files = {blob: scratch / blob for blob in self._mirror.uploads.lacking(upload)}
        side_by_side(lambda blob: shared.copy_out(blob, files[blob]), files)
        self._mirror.uploads.put_files(files)


def _plan_key(prefix: str, target_key: str) -> str:
    return f"{prefix}/plan-{digest_of(target_key.encode())}"
