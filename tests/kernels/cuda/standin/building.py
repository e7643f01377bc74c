"""Builds the stand-in's libraries when their sources change."""

import fcntl
import hashlib
import os
import re
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[4]
BUILD = ROOT / "build" / "cuda-tests"

_HERE = Path(__file__).parent
_NATIVE = ROOT / "kernels" / "native"
_PROVIDER = Path(find_spec("onnxruntime").origin).parent / "capi/libonnxruntime_providers_cuda.so"
_NAMES = ("cuda.so.1", "cudart.so.13", "cublas.so.13", "cublasLt.so.13", "curand.so.10")


def library():
    """The one that holds every call. Its name is not NVIDIA's, so nobody finds it by chance."""
    return _built() / "libstandin.so"


def named_libraries():
    """Empty libraries with NVIDIA's names, which lead ORT's CUDA provider to `library`."""
    return [_built() / f"lib{name}" for name in _NAMES]


@cache
def _built():
    sources = [Path(__file__), _NATIVE / "cuda" / "driver.h", *sorted(_HERE.glob("native/*"))]
    content = b"".join(path.read_bytes() for path in sources) + bytes(ROOT)
    content += b"%d" % (_PROVIDER.stat().st_size if _PROVIDER.exists() else 0)
    folder = BUILD / hashlib.sha256(content).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            _build(folder)
            (folder / "done").touch()
    return folder


def _build(folder):
    def link(name, *arguments):
        flags = ["-std=c++17", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
        command = [os.environ.get("CXX", "c++"), *flags, *arguments, "-o", folder / name]
        subprocess.run(command, check=True)

    rest = folder / "unsupported.cpp"
    rest.write_text('#include "forward.h"\n' + "".join(f"UNSUPPORTED({c})\n" for c in _imported()))
    headers = Path(find_spec("triton").origin).with_name("backends") / "nvidia" / "include"
    paths = [f'-DROOT="{ROOT}"', f"-I{_NATIVE}", f"-I{_HERE / 'native'}", "-isystem", headers]
    link("libstandin.so", *paths, *_HERE.glob("native/*.cpp"), rest)
    for name in _NAMES:
        options = f"-Wl,-soname,lib{name},--default-symver,--no-as-needed"
        link(f"lib{name}", "-nostdlib", options, folder / "libstandin.so")


def _imported():
    """The CUDA calls that ORT's provider binds as it loads."""
    if not _PROVIDER.exists():
        return []
    symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", _PROVIDER], text=True)
    return re.findall(r" U ((?:__)?cu(?:da|blas|rand|[A-Z])\w*)", symbols)
