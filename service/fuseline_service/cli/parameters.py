"""The arguments and flags that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from fuseline_service.errors import ServiceError

DEFAULT_URL = "http://127.0.0.1:8000"

ModelSource = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="An ONNX file, an exporter's folder or hf://ORG/REPO[/FILE][@REVISION]. Options may"
        " follow as a query, as in ?pooling=mean&precision=int8.",
    ),
]
OptionsJson = Annotated[
    str | None,
    typer.Option("--options", metavar="JSON", help='Planning options, such as {"tuning": "off"}.'),
]
Samples = Annotated[
    list[Path] | None,
    typer.Option("--sample", metavar="FILE", help="Real inputs, as .npz or JSON. Repeatable."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Url = Annotated[
    str, typer.Option("--url", metavar="URL", envvar="FUSELINE_URL", help="The service's address.")
]
KeyOption = Annotated[
    str | None,
    typer.Option(
        "--key",
        metavar="KEY",
        envvar=["FUSELINE_ADMIN_KEY", "FUSELINE_INFER_KEY"],
        help="The admin key or the inference key, if the service needs one.",
    ),
]


def check_files(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            raise ServiceError("invalid_request", f"{path} is a folder; give a file")
        if not path.is_file():
            raise ServiceError("invalid_request", f"there is no file {path}")
