import sys

import pytest

pytest.register_assert_rewrite("tests.service.harness")

from tests.service.harness import running  # noqa: E402


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    """Shared, so each test keeps to names and models of its own. Its log lists its imports."""
    command = (sys.executable, "-X", "importtime", "-m", "fuseline_service")
    with running(tmp_path_factory.mktemp("service"), command=command) as shared:
        yield shared
