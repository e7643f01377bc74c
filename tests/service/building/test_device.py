from fuseline_service.building.device import count_host_gpus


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
