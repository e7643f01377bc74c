"""The compiler's child process. It answers each JSON line with a length, then a cubin or error."""

import importlib
import json
import os
import pathlib
import signal
import sys
from typing import Any

import triton
from triton._C import libtriton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fuseline_kernels.cuda.cuobjdump import resources
from fuseline_kernels.cuda.specialization import Box, Cubin, Parameter, Path, Specialization


def compile_cubin(source: Specialization) -> Cubin:
    module, _, name = source.function.partition(".")
    function = getattr(importlib.import_module(f"fuseline_kernels.cuda.kernels.{module}"), name)
    constants: dict[Path, Any] = {}
    promises: dict[Path, Any] = {}

    def declare(path: Path, value: Any) -> str:
        if not isinstance(value, Parameter):
            constants[path] = value
            return "constexpr"
        if value.multiple > 1:
            promises[path] = [["tt.divisibility", value.multiple]]
        return value.type

    signature = source.bind(declare)
    if list(signature) != function.arg_names:
        raise TypeError(f"the kernel takes {function.arg_names}, not {list(signature)}")
    tree = ASTSource(function, signature, constants, promises)
    target = GPUTarget("cuda", source.capability, 32)
    options = {
        "num_warps": source.warps,
        "num_stages": source.stages,
        "enable_fp_fusion": source.contracts,
        "enable_reflect_ftz": False,
        "sanitize_overflow": False,
    }
    compiled = triton.compile(tree, target, options)
    # Left to itself, ptxas will spill a few registers to fit one more block on a multiprocessor.
    used, most = resources(compiled.kernel), min(65536 // (32 * source.warps), 255)
    if used["STACK"] and used["REG"] < most:
        compiled = triton.compile(tree, target, options | {"maxnreg": most})
    facts = compiled.metadata
    if facts.global_scratch_size:
        raise TypeError("the kernel makes its own TMA descriptor; pass it one instead")
    boxes = tuple(
        Box(tuple(each["block_size"]), each["swizzle"]) for each in facts.tensordesc_meta or ()
    )
    return Cubin(source, 32 * facts.num_warps, facts.shared, compiled.kernel, boxes)


def _mend_stages(
    backend: Any, stages: dict[str, Any], options: Any, language: Any, capability: int
) -> None:
    """Points TMA loads at the block's shared memory, where Triton points them at the cluster's.

    On sm_120 the cluster form compiles to a slow call into the driver, which reserves gigabytes
    for its stack. We launch no clusters, so both forms name the same memory.
    """
    if capability == 120:
        to_ptx = stages["ptx"]
        stages["ptx"] = lambda *given: to_ptx(*given).replace(
            ".shared::cluster.global.", ".shared::cta.global."
        )


def _installation() -> str:
    """Identifies Triton in its own cache keys. By default, each process would hash 400 MB."""
    library = pathlib.Path(libtriton.__file__).stat()
    return f"{triton.__version__}-{library.st_size}-{library.st_mtime_ns}"


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {error}"


def main() -> None:
    # Exit silently when the parent does.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Triton prints its diagnostics to standard output, which is where the replies go.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    triton.knobs.compilation.disable_line_info = True  # it would hold the paths of the sources
    triton.knobs.compilation.store_binary_only = True
    triton.knobs.runtime.add_stages_inspection_hook = _mend_stages
    triton.runtime.cache.triton_key = _installation
    for line in sys.stdin:
        try:
            reply = compile_cubin(Specialization(**json.loads(line))).image()
        except Exception as error:
            reply = _cause(error).encode()
        replies.write(b"%d\n%b" % (len(reply), reply))
        replies.flush()


if __name__ == "__main__":
    main()
