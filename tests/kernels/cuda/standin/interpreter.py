"""Runs a kernel's source in Triton's interpreter, or repeats the trace of an earlier block."""

import contextlib
import importlib
from collections import defaultdict
from functools import cache, partial

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import ReduceOps, ScanOps, TensorHandle
from triton.runtime.jit import JITFunction

from fuseline_kernels.cuda.specialization import Parameter
from tests.kernels.cuda.standin import shortcuts
from tests.kernels.cuda.standin.errors import Code, require
from tests.kernels.cuda.standin.operations import Operations, np_dtype
from tests.kernels.cuda.standin.tensor_maps import MAP_BYTES, Descriptor
from tests.kernels.cuda.standin.traces import Recording, Trace

_LIBDEVICE = {"tanh": np.tanh, "exp": np.exp, "atan": np.arctan, "pow": np.power, "rint": np.rint}
_OF_THE_LAUNCH = ("create_get_program_id", "create_get_num_programs")
_OPERATIONS = Operations()
_TRACES = defaultdict(Trace)


class _Language:
    """What the front end is given in place of all that computes, so that `recording` sees it."""

    recording = None

    def call(self, name, *arguments, **named):
        operation = getattr(_OPERATIONS, name)
        operation = partial(operation, **named) if named else operation
        return self.recording.call(operation, *arguments, varies=name in _OF_THE_LAUNCH)

    def assembly(self, text, constraints, operands, *_):
        (x,), instruction = operands, text.split()[0]
        if instruction == "mov.b32":
            return x
        ties_away = {"cvt.rna.tf32.f32": True, "cvt.rn.tf32.f32": False}[instruction]
        return tl.tensor(self.call("create_tf32", x.handle, ties_away), x.type)

    def libdevice(self, function, *tensors):
        handles = (tensor.handle for tensor in tensors)
        return tl.tensor(self.call("create_libdevice_call", function, *handles), tensors[0].type)

    def along_axis(self, reduction, given):
        """Triton's reductions and scans go past its builder, and work on whole tensors."""
        tensors = given if isinstance(given, tuple) else (given,)
        types = [tensor.type for tensor in tensors]

        def compute(*handles):
            results = reduction.apply(tuple(map(tl.tensor, handles, types)))
            return tuple(result.handle for result in results)

        handles = self.recording.call(compute, *(tensor.handle for tensor in tensors))
        is_scalar = getattr(reduction, "keep_dims", True) is False and len(tensors[0].shape) == 1
        results = tuple(
            tl.tensor(h, h.dtype if is_scalar else tl.block_type(h.dtype, h.data.shape))
            for h in handles
        )
        return results if isinstance(given, tuple) else results[0]

    def reduce(self, input, axis, combine_fn, keep_dims=False, **_):
        if axis is None:
            input, axis = tl.reshape(input, (input.numel,)), 0
            assert not keep_dims
        return self.along_axis(ReduceOps(axis, combine_fn, bool(keep_dims)), input)

    def associative_scan(self, input, axis, combine_fn, reverse=False, **_):
        return self.along_axis(ScanOps(axis, combine_fn, reverse), input)

    def index(self, tensor):
        return self.recording.branch(tensor.handle)

    def truth(self, tensor):
        return tensor.handle.data.size != 1 or bool(self.index(tensor))


@cache
def _interpretable(function):
    return interpreter.FunctionRewriter(function).rewrite_ast()


@contextlib.contextmanager
def _interpreting(kernel):
    """Triton's language is patched for one launch, and not by each nested call."""
    scopes = [interpreter._patch_lang(function) for function in (kernel.fn, tl.standard.cdiv.fn)]
    patch, builder, language = scopes[-1].set_attr, interpreter.interpreter_builder, _Language()
    for name in dir(builder):
        if name.startswith(("create_", "get_")) and not name.endswith("_ty"):
            patch(builder, name, partial(language.call, name))
    for name, function in _LIBDEVICE.items():
        patch(libdevice, name, partial(language.libdevice, function))
    for module in (tl, tl.core):
        patch(module, "reduce", language.reduce)
        patch(module, "associative_scan", language.associative_scan)
    patch(builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False))
    patch(tl, "inline_asm_elementwise", language.assembly)
    patch(tl.tensor, "__index__", lambda tensor: language.index(tensor))
    patch(tl.tensor, "__bool__", lambda tensor: language.truth(tensor))
    patch(JITFunction, "__call__", lambda self, *args, **kw: _interpretable(self.fn)(*args, **kw))
    try:
        with shortcuts.taken():
            yield language
    finally:
        for scope in reversed(scopes):
            scope.restore()


@cache
def _declared(source):
    """Each parameter's path, its type, and what is promised to divide it."""
    found = []

    def note(path, value):
        if isinstance(value, Parameter):
            dtype = tl.str_to_ty(value.type, None)
            found.append((path, dtype, value.multiple))
            if value.type.startswith("tensordesc"):  # its shape and its strides follow
                rank = len(dtype.block_type.shape)
                found.extend((path, kind, 1) for kind in [tl.int32] * rank + [tl.int64] * rank)

    source.bind(note)
    return found


def _handles(cubin, parameters):
    boxes = iter(cubin.boxes)
    for path, dtype, multiple in _declared(cubin.source):
        given = next(parameters)
        if block := getattr(dtype, "block_type", None):
            require(
                len(given) == MAP_BYTES, Code.INVALID_VALUE, f"parameter {path} is no tensor map"
            )
            yield Descriptor(given, block.element_ty.name, tuple(block.shape), next(boxes))
            continue
        data = np.frombuffer(given, np_dtype(dtype)).copy()
        require(len(data) == 1, Code.INVALID_VALUE, f"parameter {path} is no {dtype}")
        kept = multiple == 1 or data.item() % multiple == 0
        require(kept, Code.MISALIGNED_ADDRESS, f"{multiple} does not divide parameter {path}")
        yield TensorHandle(data, dtype)


def _arguments(source, handles):
    rest = iter(handles)

    def tensor(handle):
        return tl.tensor(handle, handle.dtype)

    def argument(_, value):
        if not isinstance(value, Parameter):
            return value
        if not isinstance(handle := next(rest), Descriptor):
            return tensor(handle)
        shape, strides = ([tensor(next(rest)) for _ in handle.block] for _ in range(2))
        block = tl.str_to_ty(value.type, None).block_type
        return tl.tensor_descriptor(handle, shape, strides, block)

    return source.bind(argument)


def in_order(blocks):
    """Backwards, because blocks run in no order that a kernel may count on."""
    return reversed(blocks)


def run(cubin, grid, parameters, memory):
    """`parameters` yields the bytes of each one that is not compiled in."""
    source, handles = cubin.source, list(_handles(cubin, parameters))
    module = f"fuseline_kernels.cuda.kernels.{source.function.partition('.')[0]}"
    kernel, trace = getattr(importlib.import_module(module), source.entry), _TRACES[source]
    _OPERATIONS.memory, language = memory, None
    _OPERATIONS.set_grid_dim(*grid)
    with contextlib.ExitStack() as patches, np.errstate(all="ignore"):
        for index in in_order(list(np.ndindex(*grid))):
            _OPERATIONS.set_grid_idx(*index)
            values = list(handles)
            if not trace.repeat(values):
                language = language or patches.enter_context(_interpreting(kernel))
                language.recording = Recording(values, len(handles))
                kernel(**_arguments(source, handles))
                language.recording.add_to(trace)
