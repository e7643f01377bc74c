"""JSON to hash, which stays the same when a field is added to its class."""

from collections.abc import Collection

from pydantic import BaseModel


def stable_json(value: BaseModel, first_fields: Collection[str]) -> str:
    """Any field but the `first_fields` is left out while it has its default."""
    unused = {
        name
        for name, field in type(value).model_fields.items()
        if name not in first_fields
        and getattr(value, name) == field.get_default(call_default_factory=True)
    }
    return value.model_dump_json(exclude=unused)
