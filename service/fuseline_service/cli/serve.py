"""`fuseline serve`."""

from pathlib import Path
from typing import Annotated

import typer

EXAMPLE = """Each flag is also an environment variable, such as FUSELINE_DATA_DIR.

Example: fuseline serve --model 'minilm=hf://Xenova/all-MiniLM-L6-v2?pooling=mean'"""


def serve(
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]SOURCE",
            help="A model to serve at start-up: a file, a folder or hf://ORG/REPO. Repeatable.",
        ),
    ] = None,
    model_repository: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A Triton Inference Server repository. It is only read."),
    ] = None,
    host: Annotated[str | None, typer.Option(help="[default: 127.0.0.1]")] = None,
    port: Annotated[int | None, typer.Option(help="0 takes a free one. [default: 8000]")] = None,
    grpc_port: Annotated[
        int | None, typer.Option(metavar="N", help="Also serve gRPC, on this port. [default: off]")
    ] = None,
    data_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Holds the models. [default: ~/.local/share/fuseline]"),
    ] = None,
    store: Annotated[
        str | None,
        typer.Option(metavar="URL", help="s3://bucket/prefix or a folder, shared by replicas."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="auto, cpu, cuda, cuda:N or cuda:N,cuda:M. [default: auto]")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(metavar="N", help="Threads per worker. [default: one per core]")
    ] = None,
    max_device_bytes: Annotated[
        int | None,
        typer.Option(metavar="N", help="GPU memory limit per worker. [default: no limit]"),
    ] = None,
    admin_key: Annotated[
        str | None,
        typer.Option(
            metavar="KEY",
            help="The key needed to change models. [default: generated, unless on loopback]",
        ),
    ] = None,
    infer_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="The key needed for inference and reads.")
    ] = None,
    no_auth: Annotated[
        bool | None, typer.Option("--no-auth", help="Require no key, even on a public address.")
    ] = None,
    log_format: Annotated[str | None, typer.Option(help="text or json. [default: text]")] = None,
) -> None:
    """Run the service."""
    flags = dict(locals())
    from fuseline_service.settings import Settings

    settings = Settings.read(**flags)
    from fuseline_service import server
    from fuseline_service.cli.startup import locate, startup_models

    server.serve(settings, startup_models(settings.model), locate)
