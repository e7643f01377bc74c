"""Choosing the devices at start."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from fuseline_service.building.messages import DeviceInfo, ProbeJob
from fuseline_service.errors import ServiceError
from fuseline_service.processes.child import ChildLost, spawn
from fuseline_service.processes.frames import Failed

_PROBE_SECONDS = 120  # a cold driver takes tens of seconds; a broken one can hang for good


async def choose_devices(requested: str, threads: int) -> tuple[DeviceInfo, ...]:
    devices = [await _choose(name, threads) for name in requested.split(",")]
    check_alike(devices)
    return tuple(devices)


def check_alike(devices: Sequence[DeviceInfo]) -> None:
    """A model is compiled, tuned and verified on the first device alone."""
    first, *others = devices
    for other in others:
        if other.target_key != first.target_key:
            raise ServiceError(
                "device_unavailable",
                f"{first.name} ({first.hardware}) and {other.name} ({other.hardware}) differ;"
                " give --device cards of one model, and run another service for the rest",
            )


async def _choose(requested: str, threads: int) -> DeviceInfo:
    async with spawn("fuseline_service.building.probe_process") as child:
        try:
            child.send(ProbeJob(requested, threads))
            async with asyncio.timeout(_PROBE_SECONDS):
                answer: DeviceInfo | Failed = (await child.receive(DeviceInfo | Failed)).message
        except ChildLost:
            fault = f"crashed ({await child.ending()})"
        except TimeoutError:
            fault = f"did not end in {_PROBE_SECONDS} s"
        else:
            if isinstance(answer, Failed):
                raise answer.error()
            return answer
    if requested == "auto":
        return replace(await _choose("cpu", threads), reason=f"the check of CUDA {fault}")
    raise ServiceError("device_unavailable", f"the check of the device {requested!r} {fault}")
