"""How a new default version would break the callers of the one that it replaces."""

from collections.abc import Iterator

from fuseline_planner.contract.signature import Port, Signature


def breaking_changes(old: Signature, new: Signature, old_number: int) -> list[str]:
    """One sentence for each. Taking more inputs, or giving more outputs, breaks no caller."""
    earlier = f"version {old_number}"
    return [*_of_inputs(old, new, earlier), *_of_outputs(old, new, earlier)]


def _of_inputs(old: Signature, new: Signature, earlier: str) -> Iterator[str]:
    for port in new.inputs:
        before = old.input_named.get(port.name)
        if not port.optional and (before is None or before.optional):
            then = "it was optional in" if before else "it was not an input of"
            yield f"The input {port.name!r} is required, but {then} {earlier}."
    for before in old.inputs:
        if after := new.input_named.get(before.name):
            yield from _of_port("input", before, after, _covers(after, before), earlier)
        else:
            yield f"The input {before.name!r} of {earlier} is gone, and a request with it fails."


def _of_outputs(old: Signature, new: Signature, earlier: str) -> Iterator[str]:
    for before in old.outputs:
        if after := new.output_named.get(before.name):
            # Exporters often leave an output's sizes open, which says nothing about a change.
            fits = not _contradicts(before, after)
            yield from _of_port("output", before, after, fits, earlier)
        else:
            yield f"The output {before.name!r} of {earlier} is gone."


def _of_port(role: str, before: Port, after: Port, shape_fits: bool, earlier: str) -> Iterator[str]:
    subject = f"The {role} {after.name!r}"
    if after.datatype != before.datatype:
        yield f"{subject} is {after.datatype}, but it was {before.datatype} in {earlier}."
    if not shape_fits:
        yield f"{subject} has {_shape(after)}, but it had {_shape(before)} in {earlier}."


def _covers(wide: Port, narrow: Port) -> bool:
    """Whether `wide` takes every shape that `narrow` does."""
    if wide.shape is None or narrow.shape is None:
        return wide.shape is None
    return wide.takes(_sizes(narrow.shape))


def _contradicts(one: Port, other: Port) -> bool:
    if one.shape is None or other.shape is None:
        return False
    return len(one.shape) != len(other.shape) or any(
        a != b and -1 not in (a, b)
        for a, b in zip(_sizes(one.shape), _sizes(other.shape), strict=True)
    )


def _sizes(shape: tuple[int | str, ...]) -> list[int]:
    return [-1 if isinstance(axis, str) else axis for axis in shape]


def _shape(port: Port) -> str:
    return "any shape" if port.shape is None else f"the shape {port.shape_text}"
