"""The store's format number, which is read before anything else is read or written."""

from pydantic import ValidationError

from fuseline_service.errors import ServiceError
from fuseline_service.store.objects import Objects, StoreUnavailable
from fuseline_service.store.records import FORMAT, StoredRecord

_KEY = "format.json"
# What a first start writes before the format, and what a new file system comes with.
_HARMLESS = {"lock", "partial", "probe", "lost+found"}


def has_format(objects: Objects) -> bool:
    """False where there is no store yet. Raises for one that this release can't use."""
    if (stored := objects.get(_KEY)) is None:
        return False
    try:
        record = StoredRecord.model_validate_json(stored)
    except ValidationError:
        record = None
    if record is None or "format" not in record.model_fields_set:
        raise ServiceError(
            "damaged_store",
            f"the store's {_KEY} is damaged, or is another program's; restore it from a backup,"
            " or give another --data-dir or --store",
        )
    if (found := record.format) != FORMAT:
        raise ServiceError(
            "damaged_store",
            f"the store has format {found}, and this release reads format {FORMAT};"
            " upgrade Fuseline, or give another --data-dir or --store",
        )
    return True


def check_not_foreign(objects: Objects) -> None:
    """Raises, having written nothing, unless this is a store already or is empty."""
    if has_format(objects):
        return
    others = [n for n in objects.top_level() if n not in _HARMLESS and not n.startswith(".")]
    if others and not has_format(objects):  # another replica may have just made the store
        raise StoreUnavailable(
            f"it holds other files, such as {others[0]!r}, and no {_KEY}, so it is not a Fuseline"
            " store; give an empty folder or prefix, and add models with `fuseline upload`",
            lasting=True,
        )


def ensure_format(objects: Objects) -> None:
    if not (has_format(objects) or objects.replace(_KEY, None, StoredRecord().encode())):
        has_format(objects)  # another replica came first
