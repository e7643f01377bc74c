"""The store's format number, which is read before anything else is read or written."""

from pydantic import ValidationError

from fuseline_service.errors import ServiceError
from fuseline_service.store.objects import Objects
from fuseline_service.store.records import FORMAT, StoredRecord

_KEY = "format.json"


def has_format(objects: Objects) -> bool:
    """False where there is no store yet. Raises for one that this release can't use."""
    if (stored := objects.get(_KEY)) is None:
        return False
    try:
        found = StoredRecord.model_validate_json(stored).format
    except ValidationError:
        raise ServiceError(
            "damaged_store", f"the store's {_KEY} is damaged; restore it from a backup"
        ) from None
    if found != FORMAT:
        raise ServiceError(
            "damaged_store",
            f"the store has format {found}, and this release reads format {FORMAT};"
            " upgrade Fuseline, or give another --data-dir or --store",
        )
    return True


def ensure_format(objects: Objects) -> None:
    if not (has_format(objects) or objects.replace(_KEY, None, StoredRecord().encode())):
        has_format(objects)  # another replica came first
