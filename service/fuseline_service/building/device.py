"""Choosing the devices at start."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from fuseline_service.building.messages import DeviceInfo, ProbeJob
from fuseline_service.errors import ServiceError
from fuseline_service.processes.jobs import JobFault, start_job

_PROBE_SECONDS = 120  # a cold driver takes tens of seconds; a broken one can hang for good
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"  # a PCI vendor, and a class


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
                " give --device only identical cards, and run another service for the rest",
            )


def count_host_gpus(bus: Path = Path("/sys/bus/pci/devices")) -> int:
    """The bus shows a card even if its driver is broken, or a container was not given it."""
    count = 0
    for device in bus.glob("*"):
        with suppress(OSError):
            vendor, kind = (device / "vendor").read_text(), (device / "class").read_text()
            count += vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CONTROLLER)
    return count


async def _choose(requested: str, threads: int) -> DeviceInfo:
    try:
        job = ProbeJob(requested, threads)
        async with start_job("fuseline_service.building.probe_process", job) as child:
            device: DeviceInfo = await child.receive(DeviceInfo, _PROBE_SECONDS)
            return device
    except JobFault as fault:
        if requested == "auto":
            return replace(await _choose("cpu", threads), reason=f"the check of CUDA {fault}")
        message = f"the check of the device {requested!r} {fault}"
        raise ServiceError("device_unavailable", message) from None
