"""One record for each model name, changed by conditional writes."""

import random
import time
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from pydantic import ValidationError

from fuseline_service.errors import ServiceError
from fuseline_service.store.folder import naming_a_full_disk
from fuseline_service.store.objects import Objects, StoreUnavailable
from fuseline_service.store.records import FORMAT, Model, name_digest

T = TypeVar("T")

_ATTEMPTS = 100


class Catalog:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._listed: set[str] = set()

    def read(self) -> tuple[list[Model], list[ServiceError]]:
        """The readable records, which callers must not modify, and an error for each other one."""
        stored = self._objects.get_all("models")
        # A listing may pass over an object that is being replaced.
        for key in self._listed - stored.keys():
            if (found := self._objects.get(key)) is not None:
                stored[key] = found
        self._listed = set(stored)
        models, faults = [], []
        for key in sorted(key for key in stored if key.endswith(".json")):
            try:
                models.append(_decode_once(key, stored[key]))
            except ServiceError as fault:
                faults.append(fault)
        return models, faults

    @naming_a_full_disk()
    def update(self, name: str, change: Callable[[Model], T]) -> tuple[Model, T]:
        """Apply `change` to the latest record; it runs again if another writer came between."""
        key = _key(name)
        for attempt in range(_ATTEMPTS):
            stored = self._objects.get(key)
            model = Model(name=name) if stored is None else _decode(key, stored)
            before, owners = model.encode(), _owners_of_files(model)
            result = change(model)
            if model.encode() == before:
                return model, result
            model.revision += 1
            deletes = _owners_of_files(model) < owners
            if self._objects.replace(key, stored, model.encode(), frees_room=deletes):
                return model, result
            time.sleep(random.uniform(0, 0.005 * attempt))
        raise StoreUnavailable(f"{_ATTEMPTS} conditional writes of {key} failed in a row")

    def copy(self, model: Model) -> None:
        """Keep another catalog's record as it is."""
        self._objects.put(_key(model.name), model.encode())


def _owners_of_files(model: Model) -> int:
    return len(model.versions) + len(model.claims)


def _key(name: str) -> str:
    return f"models/{name_digest(name)}.json"


def _decode(key: str, stored: bytes) -> Model:
    try:
        model = Model.model_validate_json(stored)
        if model.format == FORMAT and key == _key(model.name):
            return model
    except ValidationError:
        pass
    raise ServiceError(
        "damaged_store",
        f"the store's record {key} is damaged or of a newer format; restore or remove it",
    )


_decode_once = lru_cache(maxsize=1024)(_decode)  # a replica reads every record each second
