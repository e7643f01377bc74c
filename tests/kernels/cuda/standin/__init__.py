"""A stand-in for NVIDIA's driver and runtime, which runs a cubin's source in Triton's interpreter.

It has one card of each architecture, numbered as in `CAPABILITIES`. ORT's own CUDA provider loads
on it and runs our nodes, but ORT's kernels and cuBLAS fail, as on a card that ORT has no code for.

In a test, ask for a fixture of `tests.kernels.cuda.fixtures`. For any other Python process and its
children:

    eval "$(python -m tests.kernels.cuda.standin)"
"""

from tests.kernels.cuda.standin.building import BUILD, ROOT, library

__all__ = ["BUILD", "CAPABILITIES", "ROOT", "library"]

CAPABILITIES = (90, 80, 86, 89, 100, 120, 75)
