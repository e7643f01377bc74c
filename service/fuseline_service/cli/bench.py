"""`fuseline bench`."""

import re
from typing import Annotated

import typer

from fuseline_service.cli.parameters import AsJson, ModelSource, OptionsJson, Samples
from fuseline_service.cli.terminal import print_json
from fuseline_service.errors import ServiceError

EXAMPLE = "Example: fuseline bench model.onnx --shape input_ids=1x16 --shape input_ids=8x128"


def bench(
    model: ModelSource,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape",
            metavar="INPUT=8x128",
            help="The shape of one input; the other inputs are sized to match. Repeatable: naming"
            " an input again starts another case.",
        ),
    ] = None,
    samples: Samples = None,
    target: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    options: OptionsJson = None,
    as_json: AsJson = False,
) -> None:
    """Time the planned model beside stock ONNX Runtime.

    It needs no server. Outputs are compared first, and the exit status is 3 if they differ.
    """
    cases = _cases(shapes or [])
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", target):
        message = f"bench runs the model, so --target can't be {target!r}; use cpu, cuda or cuda:N"
        raise ServiceError("invalid_request", message)
    from fuseline_service.cli.planning import bench_file
    from fuseline_service.cli.report import print_comparison
    from fuseline_service.cli.sources import Source

    comparison = bench_file(Source.parse(model, options), target, samples or [], cases)
    if as_json:
        print_json(comparison.model_dump(mode="json"))
    else:
        print_comparison(comparison)
    if any(case.answers == "differ" for case in comparison.cases):
        raise ServiceError("check_failed", "the planned model's answers differ from the source's")


def _cases(flags: list[str]) -> list[dict[str, list[int]]]:
    cases: list[dict[str, list[int]]] = []
    for flag in flags:
        if not (found := re.fullmatch(r"(.+)=([0-9]{1,9}(?:x[0-9]{1,9})*)?", flag)):
            message = f"--shape can't be {flag!r}; give a name and sizes, as in input_ids=8x128"
            raise ServiceError("invalid_request", message)
        if not cases or found[1] in cases[-1]:
            cases.append({})
        cases[-1][found[1]] = [int(size) for size in found[2].split("x")] if found[2] else []
    return cases
