"""`fuseline doctor`: shows each finding as it comes, and then the verdict."""

import asyncio
import json

from msgspec.structs import asdict

from fuseline_service.cli.terminal import printable
from fuseline_service.doctor.messages import Finding
from fuseline_service.doctor.supervision import examine
from fuseline_service.errors import ServiceError


def diagnose(device: str, as_json: bool) -> bool:
    """Whether all is well. Under `auto` the CPU can serve, so what only a GPU needs may lack."""
    if "," in device:
        message = f"doctor checks one device at a time; give --device {device.split(',')[0]}"
        raise ServiceError("invalid_setting", message)
    findings: list[Finding] = []

    def found(finding: Finding) -> None:
        findings.append(finding)
        if not as_json:
            print(f"{finding.status:8}{finding.name:23} {printable(finding.detail)}", flush=True)
            if finding.remedy:
                print(f"{'':32}remedy: {finding.remedy}")

    asyncio.run(examine(device, found))
    tolerated = ("ok", "missing") if device == "auto" else ("ok",)
    faults = [finding.name for finding in findings if finding.status not in tolerated]
    if as_json:
        print(json.dumps({"ok": not faults, "checks": list(map(asdict, findings))}, indent=2))
    elif faults:
        print(f"\nNot in order: {', '.join(faults)}.")
    elif any(finding.status == "missing" for finding in findings):
        print("\nFuseline works here. What is missing matters only for serving on a GPU.")
    else:
        print("\nFuseline works here.")
    return not faults
