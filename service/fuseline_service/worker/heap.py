"""Returns freed memory to the system."""

import ctypes


def trim_heap() -> None:
    """glibc keeps much of what is freed, such as half of an unloaded model's weights."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
