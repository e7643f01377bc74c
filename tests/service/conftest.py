import sys

import pytest

from tests.service.harness import running


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """Shared, so each test keeps to names and models of its own. Its log lists its imports."""
    command = (sys.executable, "-X", "importtime", "-m", "fuseline_service")
    with running(tmp_path_factory.mktemp("service"), "--grpc-port", "0", command=command) as shared:
        yield shared
