"""Remembers the types and shapes that Triton's interpreter makes anew for every operation.

That took half of its time. Triton's own code still makes each of them once.
"""

import contextlib

import triton.language as tl
from triton.language.semantic import TritonSemantic

_new_block_type, _new_tensor = tl.block_type.__init__, tl.tensor.__init__
_broadcast = TritonSemantic.broadcast_impl_value
_BLOCK_TYPES, _TENSORS = {}, {}


def _block_type(self, element, shape):
    sizes = tuple(map(int, shape))
    if known := _BLOCK_TYPES.get((element.name, sizes)):
        self.__dict__.update(known)
    else:
        _new_block_type(self, element, shape)
        _BLOCK_TYPES[element.name, sizes] = dict(self.__dict__)


def _tensor(self, handle, kind):
    if known := _TENSORS.get(kind.name):
        self.__dict__.update(known, handle=handle)
    else:
        _new_tensor(self, handle, kind)
        _TENSORS[kind.name] = self.__dict__ | {"handle": None}


def _broadcast_if_needed(self, left, right):
    same = left.shape.type.name == right.shape.type.name  # these spell out the sizes
    return (left, right) if same else _broadcast(self, left, right)


@contextlib.contextmanager
def taken():
    tl.block_type.__init__, tl.tensor.__init__ = _block_type, _tensor
    TritonSemantic.broadcast_impl_value = _broadcast_if_needed
    try:
        yield
    finally:
        tl.block_type.__init__, tl.tensor.__init__ = _new_block_type, _new_tensor
        TritonSemantic.broadcast_impl_value = _broadcast
