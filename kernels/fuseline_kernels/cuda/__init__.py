"""The CUDA back end.

The kernels are written in Triton, the kernel language (not the inference server). `kernels` holds
their source, `templates` decides what to launch for a problem, and `compiler` compiles those
launches to cubins. Only the compiler's child processes import Triton.
"""
