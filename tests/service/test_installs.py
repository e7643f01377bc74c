import subprocess
import sys

import pytest

from tests.service.harness import ROOT, encoder, error_against_source, running, tokens
from tests.service.triton_grpc import GRPC, connect

pytestmark = pytest.mark.slow


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_an_install_serves_a_model_from_outside_the_checkout(tmp_path, source):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    scripts = tmp_path / "venv/bin"
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        # It reuses the objects that `make` compiled. The install from git compiles its own.
        reuse = ("--no-build-isolation", "--config-settings", "build-dir=build/editable")
        run(
            sys.executable, "-m", "pip", "wheel", "--no-deps", *reuse, "--wheel-dir", tmp_path, ROOT
        )
        (requirement,) = tmp_path.glob("fuseline-*.whl")
    run(
        scripts / "pip",
        "install",
        "--no-compile",
        "--constraint",
        ROOT / "constraints.txt",
        requirement,
    )

    command = [scripts / "fuseline"]
    with running(tmp_path, *GRPC, command=command, environment={"PYTHONPATH": ""}) as service:
        counts = service.serve("m", encoder())["counts"]
        assert counts["applied"] > 0
        assert counts["unexpected_fallback"] == 0
        batch = tokens([6, 2])
        assert error_against_source(service.answer("m", batch), encoder(), batch) < 1e-4
        assert all(service.http.get(page).is_success for page in ("/", "/docs"))
        with connect(service) as client:
            assert client.is_model_ready("m")
