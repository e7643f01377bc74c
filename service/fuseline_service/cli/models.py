"""`fuseline models`."""

from fuseline_service.cli.parameters import DEFAULT_URL, AsJson, KeyOption, Url
from fuseline_service.cli.terminal import print_json

EXAMPLE = "Example: fuseline models --url http://127.0.0.1:9000"


def models(url: Url = DEFAULT_URL, key: KeyOption = None, as_json: AsJson = False) -> None:
    """List a service's models."""
    from fuseline_service.cli.client import Client
    from fuseline_service.cli.report import print_models

    with Client(url, key) as client:
        listed = client.models()
    if as_json:
        print_json(listed.model_dump(mode="json", exclude_unset=True))
    else:
        print_models(listed.models)
