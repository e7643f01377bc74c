"""Runs a specialization in Triton's interpreter, mended where that is kinder than a card."""

import contextlib
import importlib
import math
from functools import cache

import ml_dtypes
import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import JITFunction

from fuseline_kernels.cuda.specialization import Parameter
from tests.kernels.cuda.standin.errors import Code, require
from tests.kernels.cuda.standin.tensor_maps import MAP_BYTES, Descriptor

_TF32_BITS = np.uint32(0xFFFFE000)
_LIBDEVICE = {"tanh": np.tanh, "exp": np.exp, "atan": np.arctan, "pow": np.power, "rint": np.rint}
_builder = interpreter.interpreter_builder
_find_np_dtype = interpreter._get_np_dtype
_NP_DTYPES = {}


def _get_np_dtype(dtype):
    """Triton's own builds its table anew for every operation."""
    name = dtype.scalar.name
    if name not in _NP_DTYPES:
        _NP_DTYPES[name] = _find_np_dtype(dtype)
    return _NP_DTYPES[name]


def _numbers(handle):
    """The interpreter keeps bf16 as integers, and would compute on those."""
    is_bf16 = handle.dtype.scalar == tl.bfloat16
    return handle.data.view(ml_dtypes.bfloat16) if is_bf16 else handle.data


def _handle(numbers, dtype):
    if dtype == tl.bfloat16:
        return TensorHandle(numbers.astype(ml_dtypes.bfloat16).view(np.uint16), dtype)
    return TensorHandle(numbers.astype(_get_np_dtype(dtype)), dtype)


def _to_tf32(values, ties_away=False):
    bits = values.view(np.uint32)
    half = np.uint32(0x1000) if ties_away else 0xFFF + (bits >> 13 & 1)
    return np.where(np.isnan(values), values, ((bits + half) & _TF32_BITS).view(np.float32))


def _block(descriptor, corner):
    addresses, inside = descriptor.locate([index.data.item() for index in corner])
    pointer = tl.pointer_type(tl.dtype(descriptor.element))
    return TensorHandle(addresses, pointer), TensorHandle(inside, tl.int1)


class _Card:
    """Takes the place of the builder's methods of the same names."""

    def __init__(self, memory):
        self.memory = memory

    def create_masked_load(self, pointers, mask, other, *_, **__):
        element = pointers.get_element_ty()
        dtype, shape = _get_np_dtype(element), pointers.data.shape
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


def _assembly(text, constraints, operands, *_):
    x, instruction = operands[0].handle.data, text.split()[0]
    if instruction == "mov.b32":
        return operands[0]
    ties_away = {"cvt.rna.tf32.f32": True, "cvt.rn.tf32.f32": False}[instruction]
    return tl.tensor(TensorHandle(_to_tf32(x, ties_away), tl.float32), operands[0].type)


def _elementwise(function):
    def call(*tensors):
        result = function(*(tensor.handle.data for tensor in tensors))
        return tl.tensor(TensorHandle(result, tl.float32), tensors[0].type)

    return call


@cache
def _interpretable(function):
    return interpreter.FunctionRewriter(function).rewrite_ast()


@contextlib.contextmanager
def _interpreting(kernel, memory):
    """Triton's language is patched for one launch, and not by each nested call."""
    scopes = [interpreter._patch_lang(function) for function in (kernel.fn, tl.standard.cdiv.fn)]
    patch = scopes[-1].set_attr
    card = _Card(memory)
    for name in vars(_Card):
        if not name.startswith("_"):
            patch(_builder, name, getattr(card, name))
    for name, function in _LIBDEVICE.items():
        patch(libdevice, name, _elementwise(function))
    patch(interpreter, "_get_np_dtype", _get_np_dtype)
    patch(_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False))
    patch(tl, "inline_asm_elementwise", _assembly)
    patch(tl.tensor, "__index__", lambda tensor: tensor.handle.data.item())
    patch(JITFunction, "__call__", lambda self, *args, **kw: _interpretable(self.fn)(*args, **kw))
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        for scope in reversed(scopes):
            scope.restore()


def in_order(blocks):
    """Backwards, because blocks run in no order that a kernel may count on."""
    return reversed(blocks)


def run(cubin, grid, parameters, memory):
    """`parameters` yields the bytes of each one that is not compiled in."""
    source, boxes = cubin.source, iter(cubin.boxes)

    def descriptor(path, block):
        encoded = next(parameters)
        require(len(encoded) == MAP_BYTES, Code.INVALID_VALUE, f"parameter {path} is no tensor map")
        shape, strides = (
            [argument(path, Parameter(kind)) for _ in block.shape] for kind in ("i32", "i64")
        )
        handle = Descriptor(encoded, block.element_ty.name, tuple(block.shape), next(boxes))
        return tl.tensor_descriptor(handle, shape, strides, block)

    def argument(path, value):
        if not isinstance(value, Parameter):
            return value
        dtype = tl.str_to_ty(value.type, None)
        if value.type.startswith("tensordesc"):
            return descriptor(path, dtype.block_type)
        data = np.frombuffer(next(parameters), _get_np_dtype(dtype)).copy()
        require(len(data) == 1, Code.INVALID_VALUE, f"parameter {path} is no {value.type}")
        kept = value.multiple == 1 or data.item() % value.multiple == 0
        require(kept, Code.MISALIGNED_ADDRESS, f"{value.multiple} does not divide parameter {path}")
        return tl.tensor(TensorHandle(data, dtype), dtype)

    module = source.function.partition(".")[0]
    kernel = getattr(
        importlib.import_module(f"fuseline_kernels.cuda.kernels.{module}"), source.entry
    )
    arguments = source.bind(argument)
    with _interpreting(kernel, memory):
        _builder.set_grid_dim(*grid)
        for index in in_order(list(np.ndindex(*grid))):
            _builder.set_grid_idx(*index)
            kernel(**arguments)
