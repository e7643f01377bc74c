"""Fuseline's kernels: what each back end supports, and the library that runs them in ORT."""

from pathlib import Path

__all__ = ["library_path"]


def library_path() -> str:
    """The library to hand to `SessionOptions.register_custom_ops_library`."""
    # An editable install spreads the package over the source tree and site-packages.
    found = [path for folder in __path__ if (path := Path(folder, "libfuseline.so")).is_file()]
    if not found:
        raise FileNotFoundError(
            "Fuseline's native library is not built. Run `pip install .`, or in the source tree "
            "`cmake -S kernels/native -B build/native && cmake --build build/native`."
        )
    return str(max(found, key=lambda path: path.stat().st_mtime))
