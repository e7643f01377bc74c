"""`fuseline plan`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from fuseline_service.cli.parameters import AsJson, ModelSource, OptionsJson, Samples
from fuseline_service.cli.terminal import print_json, print_lines
from fuseline_service.errors import ServiceError

EXAMPLE = "Example: fuseline plan model.onnx --target sm_90 --output planned"


def plan(
    model: ModelSource,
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
    min_work_share: Annotated[
        float,
        typer.Option(
            min=0,
            max=1,
            metavar="SHARE",
            help="Exit with 3 if Fuseline's kernels run less than this share of the arithmetic.",
            show_default=False,
        ),
    ] = 0,
    graph: Annotated[
        bool,
        typer.Option(
            "--graph", help="Print the semantic graph first; with --json, to standard error."
        ),
    ] = False,
) -> None:
    """Plan a model and explain the result, with no server."""
    from fuseline_service.cli.planning import plan_file
    from fuseline_service.cli.report import print_plan
    from fuseline_service.cli.sources import Source

    source = Source.parse(model, options)
    made, graph_lines = plan_file(source, target, samples or [], output, graph)
    if graph:
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            print_lines(*graph_lines, "")
    if as_json:
        print_json(made.model_dump(mode="json"))
    else:
        print_plan(made)
    counts, share, faults = made.counts, made.work_share or 0, []
    if fail_on_fallback and counts.fallback:
        faults.append(f"{counts.fallback} of {counts.recognized} recognised partitions fell back")
    if not share >= min_work_share:  # so that no plan passes a limit of NaN
        faults.append(f"the work share is {share:g}, and --min-work-share is {min_work_share:g}")
    if faults:
        raise ServiceError("check_failed", "; ".join(faults))
