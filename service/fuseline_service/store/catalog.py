"""One record for each model name, changed by conditional writes."""

from collections.abc import Callable
from typing import TypeVar

from pydantic import ValidationError

from fuseline_service.errors import ServiceError
from fuseline_service.store.folder import Folder
from fuseline_service.store.records import FORMAT, Model, digest_of

T = TypeVar("T")


class Catalog:
    def __init__(self, objects: Folder) -> None:
        self._objects = objects

    def read(self) -> tuple[list[Model], list[ServiceError]]:
        """The records that can be read, and what is wrong with the others."""
        models, faults = [], []
        for key in self._objects.keys("models"):
            try:
                if key.endswith(".json"):
                    models.append(_decode(key, self._objects.get(key) or b""))
            except ServiceError as fault:
                faults.append(fault)
        return models, faults

    def update(self, name: str, change: Callable[[Model], T]) -> tuple[Model, T]:
        """Apply `change` to the latest record; it runs again if another writer came between."""
        # A digest, because names are no paths and some file systems ignore case.
        key = f"models/{digest_of(name.encode())}.json"
        while True:
            stored = self._objects.get(key)
            model = Model(name=name) if stored is None else _decode(key, stored)
            result = change(model)
            if self._objects.replace(key, stored, model.encode()):
                return model, result


def _decode(key: str, stored: bytes) -> Model:
    try:
        model = Model.model_validate_json(stored)
        if model.format == FORMAT:
            return model
    except ValidationError:
        pass
    raise ServiceError(
        "damaged_store",
        f"the store's record {key} is damaged or of a newer format; restore or remove it",
    )
