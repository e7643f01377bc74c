"""Triton's stock client, pointed at a service."""

from contextlib import contextmanager

import pytest
from tritonclient.http import InferenceServerClient, InferInput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype


def connect(service):
    return InferenceServerClient(service.http.base_url.netloc.decode(), network_timeout=300)


def tensor(name, array, *, binary=True, datatype=None):
    given = InferInput(name, array.shape, datatype or np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array, binary_data=binary)


@contextmanager
def failing(status, *words):
    with pytest.raises(InferenceServerException) as raised:
        yield
    assert raised.value.status() == str(status), raised.value.message()
    for word in words:
        assert word in raised.value.message()
