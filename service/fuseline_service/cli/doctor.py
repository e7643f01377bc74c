"""`fuseline doctor`: shows each finding as it comes, and then the verdict."""

from typing import TYPE_CHECKING, Annotated

import typer

from fuseline_service.cli.parameters import AsJson
from fuseline_service.cli.terminal import print_json
from fuseline_service.errors import ServiceError
from fuseline_service.logs import printable

if TYPE_CHECKING:
    from fuseline_service.building.doctor.messages import Finding

EXAMPLE = "Example: fuseline doctor --device cuda:1 --json"


def doctor(
    device: Annotated[
        str | None, typer.Option(help="auto, cpu, cuda or cuda:N. [default: auto]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the libraries, the GPU and every kernel.

    It names the remedy for what is missing. The exit status is 1 if a check fails, or if --device
    names a GPU and something that it needs is missing.
    """
    from msgspec.structs import asdict

    from fuseline_service.settings import Settings

    device = Settings.read(device=device).device
    findings = _run_checks(device, quietly=as_json)
    # Under `auto` the CPU can serve, so a missing GPU dependency is not a failure.
    tolerated = ("ok", "missing") if device == "auto" else ("ok",)
    faults = [finding.name for finding in findings if finding.status not in tolerated]
    if as_json:
        print_json({"ok": not faults, "checks": list(map(asdict, findings))})
    elif faults:
        print(f"\nThese checks did not pass: {', '.join(faults)}.")
    elif any(finding.status == "missing" for finding in findings):
        print("\nFuseline works here. What is missing matters only for serving on a GPU.")
    else:
        print("\nFuseline works here.")
    if faults:
        raise typer.Exit(1)


def _run_checks(device: str, quietly: bool) -> list["Finding"]:
    import asyncio

    from fuseline_service.building.doctor.supervision import run_checks

    if "," in device:
        message = f"doctor checks one device at a time; give --device {device.split(',')[0]}"
        raise ServiceError("invalid_setting", message)
    findings: list[Finding] = []

    def found(finding: "Finding") -> None:
        findings.append(finding)
        if not quietly:
            print(f"{finding.status:8}{finding.name:23} {printable(finding.detail)}", flush=True)
            if finding.remedy:
                print(f"{'':32}remedy: {finding.remedy}")

    asyncio.run(run_checks(device, found))
    return findings
