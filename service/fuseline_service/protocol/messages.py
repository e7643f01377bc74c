"""The message classes. `make protocol` compiles the .proto files here into descriptors.binpb.

They have a descriptor pool of their own, since tritonclient and KServe put the same names in
protobuf's default one.
"""

from importlib.resources import files
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Proto: TypeAlias = Any  # a message, whose class is made at run time

POOL = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString(
    files(__package__).joinpath("descriptors.binpb").read_bytes()
).file:
    POOL.Add(_file)


def message_class(full_name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(full_name))


def to_dict(message: Proto) -> dict[str, Any]:
    """The fields that are set. protobuf's own conversion would write 64-bit integers as strings."""

    def convert(field: Any, value: Any) -> Any:
        if field.message_type:
            return to_dict(value)
        if field.enum_type and value in field.enum_type.values_by_number:
            return field.enum_type.values_by_number[value].name
        return value

    found: dict[str, Any] = {}
    for field, value in message.ListFields():
        if field.message_type and field.message_type.GetOptions().map_entry:
            entry = field.message_type.fields_by_name["value"]
            found[field.name] = {str(key): convert(entry, value[key]) for key in sorted(value)}
        elif field.is_repeated:
            found[field.name] = [convert(field, each) for each in value]
        else:
            found[field.name] = convert(field, value)
    return found
