"""A stand-in for NVIDIA's driver, which runs each cubin's source in Triton's interpreter.

In a test, ask for the `standin` fixture of `tests.kernels.cuda.fixtures`. In any other Python
process, and in its children:

    export FUSELINE_CUDA_DRIVER=$(python -m tests.kernels.cuda.standin)

It has one card of each architecture, numbered as in `CAPABILITIES`. ORT's own CUDA provider can't
use it, so plan with `staged=True`.
"""

import hashlib
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

CAPABILITIES = (90, 80, 86, 89, 100, 120, 75)

ROOT = Path(__file__).parents[4]
BUILD = ROOT / "build" / "cuda-tests"


def library():
    """The path of the stand-in libcuda, which is built when its sources change."""
    source = Path(__file__).with_name("libcuda.cpp")
    native = ROOT / "kernels" / "native"
    content = source.read_bytes() + (native / "cuda" / "driver.h").read_bytes() + bytes(ROOT)
    built = BUILD / f"libcuda-{hashlib.sha256(content).hexdigest()[:12]}.so"
    if not built.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        partial = built.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++17", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
        headers = Path(find_spec("triton").origin).with_name("backends") / "nvidia" / "include"
        paths = [f'-DROOT="{ROOT}"', f"-I{native}", "-isystem", headers]
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, *flags, *paths, source, "-o", partial], check=True)
        partial.replace(built)
    return built
