"""Reading a client's sample inputs. The planner checks them against the model, and casts them."""

import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from fuseline_planner.contract.errors import InvalidSample, quoted
from fuseline_service.errors import ServiceError
from fuseline_service.tensors.empty import check_empty_shape
from fuseline_service.tensors.json_codec import parse_json, untyped_tensor

_MAX_GROWTH_BYTES = 256 << 20  # of an archive as it is unpacked
# NumPy writes no others, and zipfile would unpack them with no regard for their stated size.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


def read_sample(path: Path, number: int) -> dict[str, ArrayLike]:
    try:
        sample = _read_archive(path) if zipfile.is_zipfile(path) else _read_json(path)
    except (ServiceError, ValueError) as error:
        raise InvalidSample(
            f"sample {number} must be an .npz file, or JSON that maps input names to tensors:"
            f" {error}"
        ) from None
    try:
        for name, array in sample.items():
            check_empty_shape(name, np.asarray(array))
    except ServiceError as error:
        raise InvalidSample(f"in sample {number}, {error}") from None
    return sample


def _read_json(path: Path) -> dict[str, ArrayLike]:
    content = path.read_bytes()
    if content.startswith(np.lib.format.MAGIC_PREFIX):
        raise ValueError("it is one array with no name; save it with numpy.savez")
    inputs = parse_json(content, "it")
    if not isinstance(inputs, dict):
        raise ValueError("it is not a JSON object")
    return {name: untyped_tensor(name, given) for name, given in inputs.items()}


def _read_archive(path: Path) -> dict[str, ArrayLike]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if sum(m.file_size for m in members) > path.stat().st_size + _MAX_GROWTH_BYTES:
                raise ValueError(
                    f"it grows by more than {_MAX_GROWTH_BYTES >> 20} MiB when it is unpacked;"
                    " send a smaller one, or save it without compression"
                )
            return {m.filename.removesuffix(".npy"): _read_array(archive, m) for m in members}
    except ValueError:
        raise
    except Exception as error:  # zipfile and NumPy raise a dozen kinds at a damaged file
        raise ValueError(f"it is damaged ({error})") from None


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> ArrayLike:
    name = quoted(member.filename)
    if not member.filename.endswith(".npy") or member.compress_type not in _METHODS:
        raise ValueError(f"{name} in it is not as numpy.savez writes an array")
    with archive.open(member) as stream:
        try:
            return np.lib.format.read_array(stream, allow_pickle=False)
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
    raise ValueError(f"{name} in it is a pickle, which is never loaded; give strings dtype=str")
