import os

import pytest

from benchmarks.conformance.cuda_host import Node
from fuseline_kernels import targets
from tests.kernels.cuda.fixtures import card, standin  # noqa: F401
from tests.kernels.cuda.standin import BUILD

# Compiling is most of these tests' time. Triton keys its cache by the source and its own version.
os.environ.setdefault("TRITON_CACHE_DIR", str(BUILD / "triton"))


@pytest.fixture
def backend(standin):  # noqa: F811
    """The stand-in's sm_90 card, staged."""
    return targets.select("cuda", staged=True)


@pytest.fixture
def host():
    """Makes nodes of the direct mode's test host, lists them in `nodes`, and closes them."""

    def load(program, packed=(), **options):
        load.nodes.append(Node(program, packed, **options))
        return load.nodes[-1]

    load.nodes = []
    yield load
    for node in load.nodes:
        node.close()
