"""`fuseline delete`."""

from contextlib import suppress
from typing import Annotated

import typer

from fuseline_service.cli.parameters import DEFAULT_URL, AsJson, KeyOption, Url
from fuseline_service.cli.terminal import print_json, print_lines, print_warnings
from fuseline_service.errors import ServiceError

EXAMPLE = "Example: fuseline delete embedder --version 1"


def delete(
    name: Annotated[str, typer.Argument(help="The model's name in the service.")],
    version: Annotated[
        int | None, typer.Option(metavar="N", help="The version to delete. [default: all]")
    ] = None,
    url: Url = DEFAULT_URL,
    key: KeyOption = None,
    as_json: AsJson = False,
) -> None:
    """Delete a model, or one version, from a service."""
    from fuseline_service.cli.client import Client

    with Client(url, key) as client:
        # Asking first also keeps a DELETE away from a server that is not Fuseline.
        before, warnings = client.model(name, version), None
        client.delete(name, version)
        if version is not None and version == before.default_version:
            with suppress(ServiceError):  # it may have been the last version
                warnings = client.model(name, None).warnings
    deleted = before.versions if version is None else [version]
    if as_json:
        print_json({"name": name, "deleted": deleted})
    else:
        print_lines(*(f"Deleted {name} version {number}" for number in deleted))
    print_warnings(warnings or ())
