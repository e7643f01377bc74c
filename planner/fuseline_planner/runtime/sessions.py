"""The one place that imports ONNX Runtime and opens its sessions."""

import ctypes
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np

import fuseline_kernels
from fuseline_kernels.tensors import Array
from fuseline_planner.contract.errors import OutOfMemory, Terminated
from fuseline_planner.contract.plan import Plan, Runtime
from fuseline_planner.runtime.failures import SessionFailure, translate

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, on import

import onnxruntime as ort

__all__ = [
    "AssignedNode",
    "CudaUnavailable",
    "Feeds",
    "Outputs",
    "Session",
    "SessionSettings",
    "Stop",
    "has_cuda_provider",
    "loads",
]

Feeds: TypeAlias = Mapping[str, Array]
Outputs: TypeAlias = dict[str, Any]  # arrays, or lists and dicts for sequences and maps

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4  # errors reach the caller as exceptions, and need no second telling
_MAX_FOLDED_BYTES = 64 << 20  # a file of a few bytes can fold into gigabytes
# A thread this long without work sleeps, in the middle of a run too. On two cores a lone MiniLM
# lost 2% by it, and two at once gained 15% (38% over stopping only between runs).
_SPIN_MICROSECONDS = 50
_SAVED_WEIGHTS = "session.optimized_model_external_initializers_file_name"
_BFLOAT16 = 16  # its number in ONNX


@dataclass(frozen=True, kw_only=True)
class SessionSettings:
    provider: Literal["cpu", "cuda"] = "cpu"
    device: int = 0
    threads: int = 0  # 0 is one for each core
    tf32: bool = False
    ort_fusions: bool = True
    source_on_cpu: bool = False  # ONNX Runtime's own kernels can't be trusted on the card
    deterministic: bool = False  # some of ONNX Runtime's reductions use atomics without it
    shares_cores: bool = False  # with other sessions, which threads that spin when idle would slow
    frugal: bool = False  # it runs now and then beside another copy, so memory counts, not time

    @classmethod
    def of(cls, plan: Plan, *, threads: int, device: int) -> Self:
        """The settings that the plan's model was verified with."""
        return cls(
            **plan.runtime.model_dump(),
            deterministic=plan.options.require_deterministic,
            threads=threads,
            device=device,
        )

    @property
    def runtime(self) -> Runtime:
        return Runtime(**{name: getattr(self, name) for name in Runtime.model_fields})

    def stock(self) -> Self:
        """For a model without our kernels, which runs on the CPU if the card can't run it."""
        return replace(self, provider="cpu", tf32=False) if self.source_on_cpu else self

    def literal(self) -> Self:
        """Runs a model just as it is written. That defines the right answer."""
        return replace(self.stock(), tf32=False, ort_fusions=False, shares_cores=True, frugal=True)


class AssignedNode(NamedTuple):
    name: str
    domain: str
    op_type: str
    provider: Literal["cpu", "cuda"]


class CudaUnavailable(RuntimeError):
    """A session was asked for on a card, and ONNX Runtime would have run it on the CPU."""


class Stop:
    """Ends the runs that it is given to, from any thread."""

    def __init__(self) -> None:
        self.options = ort.RunOptions()
        self.options.log_severity_level = _FATAL_ONLY

    def set(self) -> None:
        self.options.terminate = True


class Session:
    """A loaded model. It raises `SessionFailure`, `OutOfMemory`, `Terminated` or `DeviceLost`."""

    def __init__(
        self,
        model: Path | bytes,
        settings: SessionSettings,
        *,
        our_kernels: bool = False,
        save_as: Path | None = None,  # for the model as it is once optimised and placed
    ) -> None:
        """Give weights by a path: given bytes, ONNX Runtime keeps them beside the weights."""
        self._path, self._settings = model if isinstance(model, Path) else Path("/"), settings
        options = _options(settings)
        if our_kernels:
            options.register_custom_ops_library(fuseline_kernels.library_path())
        if save_as:
            options.optimized_model_filepath = str(save_as)
            options.add_session_config_entry(_SAVED_WEIGHTS, f"{save_as.name}.data")
        with self._translated():
            self._session = _open(model, options, settings)
        if settings.provider == "cuda" and _CUDA not in self._session.get_providers():
            # Where the provider fails to load, ONNX Runtime silently goes on with the CPU.
            raise CudaUnavailable("ONNX Runtime's CUDA provider did not load")
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        self.input_shapes: dict[str, list[int | str | None]] = {i.name: i.shape for i in inputs}
        self._output_names: list[str] = list(dict.fromkeys(port.name for port in outputs))
        self._has_bfloat16 = any("bfloat16" in port.type for port in (*inputs, *outputs))

    def run(
        self, feeds: Feeds, names: Sequence[str] | None = None, stop: Stop | None = None
    ) -> Outputs:
        wanted, options = list(names or self._output_names), stop.options if stop else None
        try:  # as `_translated`, without its cost on each request
            if self._has_bfloat16:
                values = {name: _to_ort(array) for name, array in feeds.items()}
                results = map(_from_ort, self._session.run_with_ort_values(wanted, values, options))
            else:
                results = self._session.run(wanted, dict(feeds), options)
            return dict(zip(wanted, results, strict=True))
        except Exception as error:
            raise translate(error, self._path) from error

    def assigned_nodes(self) -> list[AssignedNode]:
        """ONNX Runtime's record of where each node runs. Only a session on CUDA keeps one.

        It is made before the copies between host and device are inserted, so it lacks those.
        """
        return [
            AssignedNode(n.name, n.domain, n.op_type, "cuda" if part.ep_name == _CUDA else "cpu")
            for part in self._session.get_provider_graph_assignment_info()
            for n in part.get_nodes()
        ]

    def trim(self, feeds: Feeds) -> None:
        """Give back the memory that earlier runs left in the arenas, and reset their growth.

        ONNX Runtime does that only as a run ends, so this begins one that is stopped already.
        """
        on_card = [f"gpu:{self._settings.device}"] if self._settings.provider == "cuda" else []
        for arena in ("cpu:0", *on_card):
            (stop := Stop()).set()
            stop.options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arena)
            with suppress(Terminated, SessionFailure, OutOfMemory):
                self.run(feeds, stop=stop)

    def bound(self, feeds: Feeds) -> Callable[[], object]:
        """One run to its end, for timing. On CUDA its tensors stay on the device."""
        if self._settings.provider == "cpu" or any(a.dtype.hasobject for a in feeds.values()):
            return lambda: self.run(feeds)
        with self._translated():
            binding = self._session.io_binding()
            for name, array in feeds.items():
                # This copies the input, once, to wherever the nodes that read it run.
                binding.bind_ortvalue_input(name, _to_ort(array))
            binding.synchronize_inputs()

        def run() -> None:
            with self._translated():
                # Binding again lets go of the last results, whose shapes may depend on chance.
                for name in self._output_names:
                    binding.bind_output(name, "cuda", self._settings.device)
                self._session.run_with_iobinding(binding)
                binding.synchronize_outputs()

        run.feeds = feeds  # type: ignore[attr-defined]  # the binding borrows their memory
        return run

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's exceptions have no base class of their own
            raise translate(error, self._path) from error


def loads(model: bytes) -> bool:
    try:
        _open(model, _options(SessionSettings(threads=1)), SessionSettings())
    except Exception:
        return False
    return True


def has_cuda_provider() -> bool:
    """Whether this build of ONNX Runtime has the provider. That doesn't mean that it will start."""
    return _CUDA in ort.get_available_providers()


def _options(settings: SessionSettings) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = settings.threads
    options.use_deterministic_compute = settings.deterministic
    entries = {"optimization.constant_folding_max_output_size_in_bytes": str(_MAX_FOLDED_BYTES)}
    if settings.provider == "cuda":
        entries["session.record_ep_graph_assignment_info"] = "1"
    if settings.shares_cores:
        entries["session.force_spinning_stop"] = "1"
        entries["session.intra_op.spin_duration_us"] = str(_SPIN_MICROSECONDS)
    if not settings.ort_fusions:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if settings.frugal:
        entries["session.disable_prepacking"] = "1"
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return options


def _open(model: Path | bytes, options: Any, settings: SessionSettings) -> Any:
    providers: list[Any] = [_CPU]
    if settings.provider == "cuda":
        _load_cuda_libraries()
        providers.insert(0, (_CUDA, _cuda_options(settings)))
    return ort.InferenceSession(model, options, providers=providers, enable_fallback=0)


def _cuda_options(settings: SessionSettings) -> dict[str, int | str]:
    return {
        "device_id": settings.device,
        "use_tf32": int(settings.tf32),
        # A convolution remembers only its last shape, so a search by timing would run for each.
        "cudnn_conv_algo_search": "HEURISTIC",
    }


@cache
def _load_cuda_libraries() -> None:
    ort.preload_dlls()


def _to_ort(array: Array) -> Any:
    dense = np.require(array, requirements="C")
    if dense.dtype.name == "bfloat16":
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(dense.view(np.uint16), _BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(dense)


def _from_ort(value: Any) -> Any:
    if value.element_type() != _BFLOAT16:
        return value.numpy()
    import ml_dtypes  # late: it would double the time that a worker takes to start

    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, ml_dtypes.bfloat16).reshape(value.shape())
