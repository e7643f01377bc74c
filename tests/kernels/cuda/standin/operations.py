"""The operations of Triton's interpreter, mended where they are kinder than a card."""

import math

import ml_dtypes
import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from tests.kernels.cuda.standin.errors import Code, require

_TF32_BITS = np.uint32(0xFFFFE000)
_find_np_dtype = interpreter._get_np_dtype
_NP_DTYPES = {}


def np_dtype(dtype):
    """Triton's own builds its table anew for every operation."""
    name = dtype.scalar.name
    if name not in _NP_DTYPES:
        _NP_DTYPES[name] = _find_np_dtype(dtype)
    return _NP_DTYPES[name]


interpreter._get_np_dtype = np_dtype


def _numbers(handle):
    """The interpreter keeps bf16 as integers, and would compute on those."""
    is_bf16 = handle.dtype.name == "bf16"
    return handle.data.view(ml_dtypes.bfloat16) if is_bf16 else handle.data


def _handle(numbers, dtype):
    if dtype.name == "bf16":
        return TensorHandle(numbers.astype(ml_dtypes.bfloat16).view(np.uint16), dtype)
    return TensorHandle(numbers.astype(np_dtype(dtype), copy=False), dtype)


def _to_tf32(values, ties_away=False):
    bits = values.view(np.uint32)
    half = np.uint32(0x1000) if ties_away else 0xFFF + (bits >> 13 & 1)
    return np.where(np.isnan(values), values, ((bits + half) & _TF32_BITS).view(np.float32))


def _block(descriptor, corner):
    addresses, inside = descriptor.locate([index.data.item() for index in corner])
    pointer = tl.pointer_type(tl.dtype(descriptor.element))
    return TensorHandle(addresses, pointer), TensorHandle(inside, tl.int1)


class Operations(interpreter.InterpreterBuilder):
    memory = None  # of the card that the running kernel is on

    def create_masked_load(self, pointers, mask, other, *_, **__):
        element = pointers.get_element_ty()
        dtype, shape = np_dtype(element), pointers.data.shape
        result = np.empty(shape, dtype)
        result.view(np.uint8).fill(0xFF)  # a masked load without a default gives anything
        if other is not None:
            result[...] = other.data
        active = np.broadcast_to(mask.data, shape)
        if active.any():
            array, indices = self.memory.elements(pointers.data[active], dtype)
            result[active] = array[indices]
        return TensorHandle(result, element)

    def create_masked_store(self, pointers, values, mask, *_):
        active = np.broadcast_to(mask.data, pointers.data.shape)
        if active.any():
            array, indices = self.memory.elements(pointers.data[active], values.data.dtype)
            array[indices] = np.broadcast_to(values.data, active.shape)[active]

    def create_descriptor_load(self, descriptor, corner, *_):
        zero = _handle(np.zeros(1), tl.dtype(descriptor.element))
        block = self.create_masked_load(*_block(descriptor, corner), zero)
        return TensorHandle(_to_tf32(block.data), tl.float32) if descriptor.rounds else block

    def create_descriptor_store(self, descriptor, values, corner):
        require(min(index.data.item() for index in corner) >= 0, Code.LAUNCH_FAILED, "a TMA store")
        pointers, inside = _block(descriptor, corner)
        self.create_masked_store(pointers, values, inside)

    def create_atomic_rmw(self, operation, pointers, values, mask, *_):
        """Of one integer for each block."""
        before = self.create_masked_load(pointers, mask, None)
        after = {ir.ATOMIC_OP.XCHG: values.data, ir.ATOMIC_OP.ADD: before.data + values.data}
        self.create_masked_store(pointers, TensorHandle(after[operation], values.dtype), mask)
        return before

    def cast_impl(self, source, target):
        return _handle(_numbers(source), target.scalar)

    def create_fp_to_fp(self, source, target, rounding):
        return self.cast_impl(source, target)

    def get_bf16(self, value):
        return _handle(np.array([value]), tl.bfloat16)

    def binary_op(self, left, right, function):
        result = function(_numbers(left), _numbers(right))
        if result.dtype == bool:
            return TensorHandle(result, tl.int1)
        return _handle(result, left.dtype.scalar)

    def create_maxnumf(self, left, right):
        return self.binary_op(left, right, np.fmax)

    def create_minnumf(self, left, right):
        return self.binary_op(left, right, np.fmin)

    def create_erf(self, x):
        values = np.fromiter(map(math.erf, x.data.ravel().tolist()), np.float32, x.data.size)
        return TensorHandle(values.reshape(x.data.shape), tl.float32)

    def create_dot(self, a, b, total, precision, _):
        if a.dtype.scalar == tl.int8:
            exact = np.einsum("mk,kn->mn", a.data.astype(np.int64), b.data) + total.data
            return TensorHandle(exact.clip(-(2**31), 2**31 - 1).astype(np.int32), tl.int32)
        operands = [_numbers(each).astype(np.float32) for each in (a, b)]
        if precision == ir.INPUT_PRECISION.TF32 and a.dtype.scalar == tl.float32:
            # Tensor cores drop the low bits. Only a kernel that rounds first escapes the bias.
            operands = [(each.view(np.uint32) & _TF32_BITS).view(np.float32) for each in operands]
        # Not matmul: on busy cores, waking BLAS's threads takes far longer than a tile does.
        return TensorHandle(np.einsum("mk,kn->mn", *operands) + total.data, tl.float32)

    def create_tf32(self, x, ties_away):
        return TensorHandle(_to_tf32(x.data, ties_away), tl.float32)

    def create_libdevice_call(self, function, *operands):
        return TensorHandle(function(*(each.data for each in operands)), tl.float32)
