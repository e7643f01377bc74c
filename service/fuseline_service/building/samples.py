"""Reading a client's sample inputs. The planner checks them against the model, and casts them."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from fuseline_planner.errors import InvalidSample
from fuseline_service.errors import ServiceError
from fuseline_service.inference.json_tensors import parse_json, untyped_tensor


def read_sample(path: Path, number: int) -> dict[str, ArrayLike]:
    try:
        if zipfile.is_zipfile(path):
            with np.load(path, allow_pickle=False) as archive:
                return dict(archive)
        inputs = parse_json(path.read_bytes(), "it")
        if isinstance(inputs, dict):
            return {name: untyped_tensor(name, given) for name, given in inputs.items()}
        cause = "it is no JSON object"
    except (ServiceError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = str(error)
    raise InvalidSample(
        f"sample {number} must be an .npz file, or JSON that maps input names to tensors: {cause}"
    )
