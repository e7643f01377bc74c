"""The plan cache and the built-model cache. What is missing or damaged in them is a miss."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from fuseline_planner.contract.plan import Plan
from fuseline_planner.contract.signature import Signature
from fuseline_service.store.eviction import evict
from fuseline_service.store.folder import Folder
from fuseline_service.store.holds import Holds
from fuseline_service.store.records import FORMAT, BuildRecipe, BuiltModel, digest_of

_DIGEST_LENGTH = 64
_PLANS, _BUILT = "cache/plans", "cache/built"


class PlanStore:
    """The planner's cache protocol. With `refresh` it finds nothing, and still stores."""

    def __init__(self, objects: Folder, *, refresh: bool) -> None:
        self._objects = objects
        self._refresh = refresh

    def get(self, key: str) -> bytes | None:
        if self._refresh:
            return None
        self._objects.touch(self._key(key))
        return _get_checked(self._objects, self._key(key))

    def put(self, key: str, value: bytes) -> None:
        _put_checked(self._objects, self._key(key), value)

    @staticmethod
    def _key(key: str) -> str:
        return f"{_PLANS}/{digest_of(key.encode())}"


class BuiltCache:
    """Built models for one target, found by the upload's digest without reading the model."""

    def __init__(self, objects: Folder, holds: Holds, target_key: str, max_bytes: int) -> None:
        self._objects = objects
        self._holds = holds
        self._target = digest_of(target_key.encode())
        self._max_bytes = max_bytes

    def get(self, recipe: BuildRecipe) -> BuiltModel | None:
        stored = _get_checked(self._objects, self._key(recipe, "record"))
        try:
            built = BuiltModel.model_validate_json(stored or b"")
        except ValidationError:
            return None
        return built if built.format == FORMAT else None

    def put(
        self, recipe: BuildRecipe, plan: Plan, signature: Signature, folder: Path, *, linkable: bool
    ) -> BuiltModel:
        """Keep every file in `folder`."""
        digests = {path: digest_of(path) for path in folder.rglob("*") if path.is_file()}
        files = {path.relative_to(folder).as_posix(): digest for path, digest in digests.items()}
        keyed = {self._key(recipe, digest): path for path, digest in digests.items()}
        self._objects.put_files(keyed, durable=False)
        built = BuiltModel(plan=plan, signature=signature, files=files, linkable=linkable)
        _put_checked(self._objects, self._key(recipe, "record"), built.encode())
        return built

    def check_out(self, recipe: BuildRecipe, built: BuiltModel, folder: Path) -> bool:
        """Lay the files out in `folder`. If any is damaged, drop the entry and return False."""
        self._holds.entry(self._entry(recipe), folder)
        self._objects.touch(self._key(recipe, "record"))
        with suppress(FileNotFoundError):
            for name, digest in built.files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                self._objects.get_file(
                    self._key(recipe, digest), folder / name, link=built.linkable
                )
            if all(digest_of(folder / name) == digest for name, digest in built.files.items()):
                return True
        self._objects.delete(*(self._key(recipe, k) for k in ("record", *built.files.values())))
        return False

    def sweep(
        self, recorded: list[BuildRecipe] | None, serving: list[BuildRecipe], held: set[str]
    ) -> set[str]:
        """Drop what no `recorded` recipe needs, if all are known, then what passes the limit.

        Returns the uploads that still have a built model or a worker.
        """
        entries: dict[str, list[str]] = defaultdict(list)
        for key in self._objects.keys(_BUILT):
            entries[key.rpartition("/")[0]].append(key)
        in_use = self._holds.current()[1] | set(map(self._entry, serving))
        for entry in in_use:
            self._objects.touch(f"{entry}/record")
        spared = in_use | {entry for entry in entries if _upload_of(entry) in held}
        wanted = set(map(_recipe_prefix, recorded or ()))
        for entry in entries.keys() - spared:
            # A built model holds the user's weights, so it goes when its version does.
            deleted = recorded is not None and entry.rpartition("-")[0] not in wanted
            if deleted or f"{entry}/record" not in entries[entry]:
                self._objects.delete(*entries.pop(entry))
        plans = {key: [key] for key in self._objects.keys(_PLANS)}
        left = evict(self._objects, entries | plans, spared, self._max_bytes)
        return set(map(_upload_of, in_use | (left - plans.keys())))

    def _entry(self, recipe: BuildRecipe) -> str:
        return f"{_recipe_prefix(recipe)}-{self._target}"

    def _key(self, recipe: BuildRecipe, leaf: str) -> str:
        return f"{self._entry(recipe)}/{leaf}"


def _recipe_prefix(recipe: BuildRecipe) -> str:
    return f"{_BUILT}/{recipe.upload}/{digest_of(recipe.key().encode())}"


def _upload_of(entry: str) -> str:
    return entry.removeprefix(f"{_BUILT}/").partition("/")[0]


def _put_checked(objects: Folder, key: str, value: bytes) -> None:
    objects.put(key, digest_of(value).encode() + value, durable=False)


def _get_checked(objects: Folder, key: str) -> bytes | None:
    stored = objects.get(key) or b""
    digest, value = stored[:_DIGEST_LENGTH], stored[_DIGEST_LENGTH:]
    return value if digest == digest_of(value).encode() else None
