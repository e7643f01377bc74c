"""The CUDA back end.

`templates` decide what to launch for a problem, `kernels` hold the Triton source, and `compiler`
turns one into cubins for the other. Only the compiler's child processes import Triton.
"""
