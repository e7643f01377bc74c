"""`fuseline upload`."""

from contextlib import suppress
from typing import Annotated

import typer

from fuseline_service.cli.parameters import (
    DEFAULT_URL,
    AsJson,
    KeyOption,
    ModelSource,
    OptionsJson,
    Samples,
    Url,
)
from fuseline_service.cli.terminal import print_json, print_lines, print_warnings
from fuseline_service.errors import ServiceError

EXAMPLE = "Example: fuseline upload model.onnx --name embedder"


def upload(
    model: ModelSource,
    name: Annotated[
        str | None, typer.Option(help="The name to serve it under. [default: the source's name]")
    ] = None,
    options: OptionsJson = None,
    samples: Samples = None,
    url: Url = DEFAULT_URL,
    key: KeyOption = None,
    as_json: AsJson = False,
) -> None:
    """Send a model and its files to a service.

    It waits until the new version serves. An upload that fails or is interrupted is removed.
    """
    from fuseline_service.cli.client import Client
    from fuseline_service.cli.form import UploadForm
    from fuseline_service.cli.publishing import publish
    from fuseline_service.cli.report import print_plan
    from fuseline_service.cli.sources import Source

    with Client(url, key) as client:
        source = Source.parse(model, options)
        form = UploadForm(source, source.default_name if name is None else name, samples or [])
        view, new = publish(client, form)
        if as_json:
            print_json(view.model_dump(mode="json", exclude_unset=True))
        else:
            with suppress(ServiceError):  # the model serves, even if its plan can't be fetched
                print_plan(client.plan(view.name, view.version))
                print()
            state = "now serves" if new else "has these files and options already, and serves"
            place = f"on {view.device} at {client.address}"
            print_lines(f"{view.name} version {view.version} {state} {place}")
    print_warnings(view.warnings or ())
