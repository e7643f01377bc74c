"""The `fuseline` command. Each sub-command imports what it needs, so that --help is quick."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fuseline_planner.errors import ClientError
from fuseline_service.cli import serve
from fuseline_service.cli.terminal import printable
from fuseline_service.errors import ServiceError

app = typer.Typer(
    help="Serve ONNX models on fused kernels that are verified before they serve.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


app.command(epilog=serve.EXAMPLE)(serve.serve)


@app.command(epilog="Example: fuseline plan model.onnx --target sm_90 --output planned")
def plan(
    model: Annotated[Path, typer.Argument(help="An ONNX file, with its data files beside it.")],
    target: Annotated[
        str, typer.Option(help="cpu, cuda, cuda:N, or sm_NN to compile without a GPU.")
    ] = "cpu",
    options: Annotated[
        str | None, typer.Option(metavar="JSON", help='Such as {"tuning": "off"}.')
    ] = None,
    sample: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Inputs to verify with, as .npz or JSON. Repeatable."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan alone, as JSON.")] = False,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the planned model and its plan here.")
    ] = None,
) -> None:
    """Plan a model and explain the result, with no server."""
    from fuseline_service.cli.planning import plan_file
    from fuseline_service.cli.report import print_plan

    made = plan_file(model, target, options, sample or [], output)
    if as_json:
        print(made.model_dump_json(indent=2))
    else:
        print_plan(made)


@app.command(epilog="Example: fuseline doctor --device cuda:1 --json")
def doctor(
    device: Annotated[
        str | None, typer.Option(help="auto, cpu, cuda or cuda:N. [default: auto]")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check the libraries, the GPU and every kernel.

    It names the remedy for what is missing. The exit status is 1 if a check fails, or if --device
    names a GPU and something that it needs is missing.
    """
    from fuseline_service.cli.doctor import diagnose
    from fuseline_service.settings import Settings

    if not diagnose(Settings.read(device=device).device, as_json):
        raise typer.Exit(1)


def main() -> None:
    try:
        app(prog_name="fuseline")
    except (ServiceError, ClientError) as error:
        sys.exit(f"error: {printable(str(error))}")
    except OSError as error:
        sys.exit(f"error: {error.filename or 'a file'} can't be used: {error.strerror}")
