import os

from tests.kernels.cuda.fixtures import standin  # noqa: F401
from tests.kernels.cuda.standin import BUILD

# Compiling is most of these tests' time. Triton keys its cache by the source and its own version.
os.environ.setdefault("TRITON_CACHE_DIR", str(BUILD / "triton"))
