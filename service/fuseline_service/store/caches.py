"""The plan cache and the built-model cache. What is missing or damaged in them is a miss."""

from pathlib import Path

from pydantic import ValidationError

from fuseline_planner.plan import Plan
from fuseline_planner.signature import Signature
from fuseline_service.store.folder import Folder
from fuseline_service.store.records import FORMAT, BuiltModel, Recipe, digest_of

_DIGEST_LENGTH = 64


class PlanCache:
    """The planner's cache protocol. With `refresh` it finds nothing, and still stores."""

    def __init__(self, objects: Folder, *, refresh: bool) -> None:
        self._objects = objects
        self._refresh = refresh

    def get(self, key: str) -> bytes | None:
        return None if self._refresh else _get_checked(self._objects, self._key(key))

    def put(self, key: str, value: bytes) -> None:
        _put_checked(self._objects, self._key(key), value)

    @staticmethod
    def _key(key: str) -> str:
        return f"cache/plans/{digest_of(key.encode())}"


class BuiltCache:
    """Built models for one target, found by the upload's digest without reading the model."""

    def __init__(self, objects: Folder, target_key: str) -> None:
        self._objects = objects
        self._target_key = target_key

    def get(self, recipe: Recipe) -> BuiltModel | None:
        stored = _get_checked(self._objects, self._key(recipe, "record"))
        try:
            built = BuiltModel.model_validate_json(stored or b"")
        except ValidationError:
            return None
        return built if built.format == FORMAT else None

    def put(self, recipe: Recipe, plan: Plan, signature: Signature, folder: Path) -> BuiltModel:
        files = {}
        for path in filter(Path.is_file, folder.rglob("*")):
            digest = files[path.relative_to(folder).as_posix()] = digest_of(path)
            self._objects.put_file(self._key(recipe, digest), path, durable=False)
        built = BuiltModel(plan=plan, signature=signature, files=files)
        _put_checked(self._objects, self._key(recipe, "record"), built.encode())
        return built

    def check_out(self, recipe: Recipe, built: BuiltModel, folder: Path) -> bool:
        """Lay the files out in `folder`. If any is not whole, drop the entry and say False."""
        for name, digest in built.files.items():
            try:
                self._objects.get_file(self._key(recipe, digest), folder / name, link=True)
                if digest_of(folder / name) == digest:
                    continue
            except FileNotFoundError:
                pass
            for stale in ("record", *built.files.values()):
                self._objects.delete(self._key(recipe, stale))
            return False
        return True

    def _key(self, recipe: Recipe, leaf: str) -> str:
        variant = digest_of(f"{self._target_key} {recipe.model_dump_json()}".encode())
        return f"cache/built/{recipe.upload}/{variant}/{leaf}"


def keep_only_built_from(objects: Folder, uploads: set[str]) -> None:
    """A built model holds the user's weights, so it goes when its upload does."""
    for key in objects.keys("cache/built"):
        if key.split("/")[2] not in uploads:
            objects.delete(key)


def _put_checked(objects: Folder, key: str, value: bytes) -> None:
    objects.put(key, digest_of(value).encode() + value, durable=False)


def _get_checked(objects: Folder, key: str) -> bytes | None:
    stored = objects.get(key) or b""
    digest, value = stored[:_DIGEST_LENGTH], stored[_DIGEST_LENGTH:]
    return value if digest == digest_of(value).encode() else None
