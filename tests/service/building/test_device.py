import asyncio

import pytest

from fuseline_service.building.device import choose_devices, count_host_gpus
from fuseline_service.errors import ServiceError
from tests.kernels.cuda.fixtures import card  # noqa: F401
from tests.kernels.cuda.standin import CAPABILITIES


def test_only_nvidias_graphics_devices_count_as_gpus(tmp_path):
    devices = {
        "card": ("0x10de", "0x030000"),
        "card without a display": ("0x10de", "0x030200"),
        "its audio": ("0x10de", "0x040300"),
        "the server's console": ("0x1a03", "0x030000"),
        "unreadable": (),
    }
    for name, values in devices.items():
        (tmp_path / name).mkdir()
        for file, value in zip(("vendor", "class"), values, strict=False):
            (tmp_path / name / file).write_text(f"{value}\n")
    assert count_host_gpus(tmp_path) == 2
    assert count_host_gpus(tmp_path / "no bus") == 0


def chosen(requested):
    (device,) = asyncio.run(choose_devices(requested, threads=1))
    return device


@pytest.mark.slow
@pytest.mark.usefixtures("card")
def test_auto_takes_a_card_that_runs_only_our_kernels_and_says_what_that_means():
    device = chosen("auto")
    assert device.name == "cuda:0"
    assert "no kernel image" in device.reason
    assert "a model that needs them will be refused" in device.reason


@pytest.mark.slow
@pytest.mark.usefixtures("card")
def test_a_card_that_runs_neither_orts_kernels_nor_ours_is_refused():
    with pytest.raises(ServiceError, match=r"own kernels do not run .* no kernels for sm_75"):
        chosen(f"cuda:{CAPABILITIES.index(75)}")
