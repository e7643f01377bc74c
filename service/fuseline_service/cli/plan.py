"""`fuseline plan`."""

from pathlib import Path
from typing import Annotated

import typer

from fuseline_service.cli.parameters import AsJson, ModelFile, OptionsJson, Samples
from fuseline_service.cli.terminal import print_json
from fuseline_service.errors import ServiceError

EXAMPLE = "Example: fuseline plan model.onnx --target sm_90 --output planned"


def plan(
    model: ModelFile,
    target: Annotated[
        str, typer.Option(help="cpu, cuda, cuda:N, or sm_NN to compile without a GPU.")
    ] = "cpu",
    options: OptionsJson = None,
    samples: Samples = None,
    as_json: AsJson = False,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the planned model and its plan here.")
    ] = None,
    fail_on_fallback: Annotated[
        bool, typer.Option("--fail-on-fallback", help="Exit with 3 if a partition falls back.")
    ] = False,
) -> None:
    """Plan a model and explain the result, with no server."""
    from fuseline_service.cli.planning import plan_file
    from fuseline_service.cli.report import print_plan

    made = plan_file(model, target, options, samples or [], output)
    if as_json:
        print_json(made.model_dump(mode="json"))
    else:
        print_plan(made)
    if fail_on_fallback and made.counts.fallback:
        share = f"{made.counts.fallback} of {made.counts.recognized}"
        raise ServiceError("check_failed", f"{share} recognised partitions fell back")
