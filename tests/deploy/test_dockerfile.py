"""What can be told from the Dockerfile's text. `make test-image` runs its steps."""

import re
import tomllib
from pathlib import Path

import pytest

from fuseline_service.settings import Settings
from tests.deploy.image import dockerfile
from tests.service.harness import ROOT


def test_every_stage_comes_from_an_earlier_one_or_from_a_dated_debian():
    earlier = set()
    for name, stage in dockerfile.stages().items():
        assert stage.parent in earlier or re.fullmatch(r"debian:\w+-\d{8}-slim", stage.parent)
        assert set(re.findall(r"--from=([\w-]+)", str(stage.steps))) <= earlier
        if any("pip install" in rest for _, rest in stage.steps):
            assert dockerfile.config(name).environment["PIP_CONSTRAINT"] == "/src/constraints.txt"
        earlier.add(name)


def test_the_default_target_is_the_gpus():
    assert list(dockerfile.stages())[-1] == "gpu"


@pytest.mark.parametrize(("target", "device"), [("gpu", "cuda"), ("cpu", "cpu")])
def test_an_image_names_its_device_and_writes_to_its_volume_alone(monkeypatch, target, device):
    image = dockerfile.config(target)
    for name, value in image.environment.items():
        if name.startswith("FUSELINE_"):
            assert name.removeprefix("FUSELINE_").lower() in Settings.model_fields
            monkeypatch.setenv(name, value)
    settings = Settings.read()
    assert (settings.device, settings.host, settings.port) == (device, "0.0.0.0", image.port)
    assert settings.grpc_port == image.grpc_port == 8001
    written = settings.data_dir, image.environment["HOME"], image.environment["TMPDIR"]
    assert all(Path(folder).is_relative_to(image.volume) for folder in written)
    assert image.user == "10001:10001"


def test_the_build_context_has_every_file_of_the_package_and_no_compiled_one():
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["scikit-build"]
    folders = [*build["wheel"]["packages"], build["cmake"]["source-dir"]]
    files = {path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()}
    compiled = {path for path in files if path.suffix == ".so" or "__pycache__" in path.parts}
    context = {ROOT / path for path in dockerfile.context()}
    assert files - compiled | {ROOT / "kernels/build.toml"} <= context
    assert not compiled & context
