"""Extreme values of each datatype, and a model that gives them back."""

import numpy as np

from tests.service.harness import parse

REALS = [0.1, -0.0, np.nan, np.inf, -np.inf, 65504]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
VALUES = {
    **{kind: np.array([np.iinfo(kind).min, 1, np.iinfo(kind).max], kind) for kind in INTEGERS},
    "bool": np.array([True, False, True]),
    "float16": np.array(REALS, np.float16),
    "float": np.array(REALS, np.float32),
    "double": np.array(REALS, np.float64),
    "string": np.array(["", "naïve ☃", "a\0b"], object),
}
EVERY_TYPE = parse(
    f"g ({', '.join(f'{kind}[{kind}_n] in_{kind}' for kind in VALUES)})"
    f" => ({', '.join(f'{kind}[{kind}_n] out_{kind}' for kind in VALUES)})"
    f" {{ {' '.join(f'out_{kind} = Identity(in_{kind})' for kind in VALUES)} }}"
)


def assert_same(result, values):
    for kind, array in values.items():
        back = result.as_numpy(f"out_{kind}")
        if kind == "string":
            assert [t.decode() if isinstance(t, bytes) else t for t in back] == array.tolist()
        else:
            assert (back.dtype, back.shape) == (array.dtype, array.shape)
            assert back.tobytes() == array.tobytes()
