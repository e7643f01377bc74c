"""Opens and runs ONNX Runtime's sessions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import fuseline_kernels
from fuseline_kernels.tensors import Array
from fuseline_planner.contract.errors import OutOfMemory, Terminated
from fuseline_planner.contract.plan import Plan, Runtime
from fuseline_planner.runtime.card import DeviceTensor
from fuseline_planner.runtime.failures import SessionFailure, translate
from fuseline_planner.runtime.library import load_cuda_libraries, ort
from fuseline_planner.runtime.ort_values import BFLOAT16, NUMERIC, Held, dtype_of, from_ort, to_ort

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
_FATAL_ONLY = 4  # errors reach the caller as exceptions, so they need not be logged too
_MAX_FOLDED_BYTES = 64 << 20  # a file of a few bytes can fold into gigabytes
# A thread this long without work sleeps, in the middle of a run too. On two cores a lone MiniLM
# lost 2% by it, and two at once gained 15% (38% over stopping only between runs).
_SPIN_MICROSECONDS = 50
_SAVED_WEIGHTS = "session.optimized_model_external_initializers_file_name"


@dataclass(frozen=True, kw_only=True)
class SessionSettings:
    provider: Literal["cpu", "cuda"] = "cpu"
    device: int = 0
    threads: int = 0  # 0 is one for each core
    tf32: bool = False
    ort_fusions: bool = True
    source_on_cpu: bool = False  # ONNX Runtime's own kernels can't be trusted on the card
    deterministic: bool = False  # some of ONNX Runtime's reductions use atomics without it
    shares_cores: bool = False  # with other sessions, so idle threads must not spin
    frugal: bool = False  # save memory, not time: it runs rarely, beside another copy
    cuda_graphs: bool = False  # runs may be captured; a model with copies or branches won't load
    max_device_bytes: int = 0  # for weights and tensors; 0 is no limit
    stream: int = 0  # a CUstream for the provider to work on, in place of its own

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

    def check(self) -> None:
        if self.options.terminate:
            raise Terminated("the run was stopped before it began")

    @cached_property
    def options_without_graph(self) -> Any:
        """Without this entry a run replays graph 0, whatever its feeds are."""
        self.options.add_run_config_entry("gpu_graph_id", "-1")
        return self.options


class Session:
    """A loaded model. It raises `SessionFailure`, `OutOfMemory`, `Terminated` or `DeviceLost`."""

    def __init__(
        self,
        model: Path | bytes,
        settings: SessionSettings,
        *,
        our_kernels: bool = False,
        save_as: Path | None = None,  # for the model as it is once optimised and placed
        weights: Held | None = None,  # in place of the file's, so that sessions can share them
        resident: Held | None = None,  # inputs that every run gets
    ) -> None:
        """Pass a model with weights as a path: ONNX Runtime would keep bytes as a second copy."""
        self._path, self._settings = model if isinstance(model, Path) else Path("/"), settings
        options = _options(settings)
        if our_kernels:
            options.register_custom_ops_library(fuseline_kernels.library_path())
        self._weights, self._resident = weights or {}, resident or {}
        for name, value in self._weights.items():
            options.add_initializer(name, value)
        if save_as:
            options.optimized_model_filepath = str(save_as)
            options.add_session_config_entry(_SAVED_WEIGHTS, f"{save_as.name}.data")
        with self._translated():
            self._session = _open(model, options, settings)
        if settings.provider == "cuda" and _CUDA not in self._session.get_providers():
            # Where the provider fails to load, ONNX Runtime silently goes on with the CPU.
            raise CudaUnavailable("ONNX Runtime's CUDA provider did not load")
        inputs = [port for port in self._session.get_inputs() if port.name not in self._resident]
        outputs = self._session.get_outputs()
        self.input_shapes: dict[str, list[int | str | None]] = {i.name: i.shape for i in inputs}
        self.output_names: list[str] = list(dict.fromkeys(port.name for port in outputs))
        self._has_bfloat16 = any("bfloat16" in port.type for port in (*inputs, *outputs))
        ports = (*inputs, *outputs, *self._session.get_overridable_initializers())
        self.is_numeric = all(port.type in NUMERIC for port in ports)

    def run(
        self, feeds: Feeds, names: Sequence[str] | None = None, stop: Stop | None = None
    ) -> Outputs:
        wanted, options = list(names or self.output_names), stop.options if stop else None
        if self._settings.cuda_graphs:
            options = (stop or Stop()).options_without_graph
        try:  # as `_translated`, without its cost on each request
            if self._has_bfloat16:
                values = {name: to_ort(array) for name, array in feeds.items()}
                values.update(self._resident)
                results = map(from_ort, self._session.run_with_ort_values(wanted, values, options))
            else:
                results = self._session.run(wanted, {**feeds, **self._resident}, options)
            return dict(zip(wanted, results, strict=True))
        except Exception as error:
            raise translate(error, self._path) from error

    def run_bound(
        self,
        feeds: Feeds,
        names: Sequence[str],
        stop: Stop | None,
        fetch: Callable[[Mapping[str, DeviceTensor]], Outputs],
    ) -> Outputs:
        """A run of a numeric model on CUDA, whose outputs on the card `fetch` copies from there."""
        names = list(dict.fromkeys(names))
        with self._translated():
            binding = self._bind_inputs(feeds)
            for name in names:
                on_host = name in self.host_outputs
                binding.bind_output(name, *("cpu", 0) if on_host else self._card)
            self._session.run_with_iobinding(binding, (stop or Stop()).options_without_graph)
            binding.synchronize_outputs()
            values = dict(zip(names, binding.get_outputs(), strict=True))
        fetched = fetch(
            {
                name: DeviceTensor(value.data_ptr(), dtype_of(value), tuple(value.shape()))
                for name, value in values.items()
                if value.device_name() != "cpu"
            }
        )
        return {n: fetched[n] if n in fetched else from_ort(values[n]).copy() for n in names}

    def graph(
        self, number: int, inputs: Mapping[str, DeviceTensor], outputs: Mapping[str, DeviceTensor]
    ) -> Callable[[], None]:
        """A run on these very tensors. The first call captures it, and later ones replay it."""
        options = Stop().options
        options.add_run_config_entry("gpu_graph_id", str(number))
        with self._translated():
            binding = self._binding()
            for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
                for name, (address, dtype, shape) in tensors.items():
                    kind = BFLOAT16 if dtype.name == "bfloat16" else dtype
                    bind(name, *self._card, kind, shape, address)

        def launch() -> None:
            with self._translated():
                self._session.run_with_iobinding(binding, options)

        return launch

    @cached_property
    def host_inputs(self) -> list[str]:
        """Those that ONNX Runtime reads in the host's memory."""
        return _on_host(self._session.get_inputs(), self._session.get_input_memory_infos())

    @cached_property
    def host_outputs(self) -> list[str]:
        return _on_host(self._session.get_outputs(), self._session.get_output_memory_infos())

    def assigned_nodes(self) -> list[AssignedNode]:
        """ONNX Runtime's record of where each node runs. Only a session on CUDA keeps one.

        It is made before the copies between host and device are inserted, so it lacks those.
        """
        return [
            AssignedNode(n.name, n.domain, n.op_type, "cuda" if part.ep_name == _CUDA else "cpu")
            for part in self._session.get_provider_graph_assignment_info()
            for n in part.get_nodes()
        ]

    def trim(self, feeds: Feeds, *, device: bool = True) -> None:
        """Give back the memory that earlier runs left in the arenas, and reset their growth.

        ONNX Runtime does that only as a run ends, so this begins one that is stopped already.
        The arena on the `device` must be spared while any graph may still be replayed.
        """
        on_card = [f"gpu:{self._settings.device}"] if self._settings.provider == "cuda" else []
        for arena in ("cpu:0", *(on_card if device else ())):
            (stop := Stop()).set()
            stop.options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arena)
            with suppress(Terminated, SessionFailure, OutOfMemory):
                self.run(feeds, stop=stop)

    def enqueuer(self, feeds: Feeds) -> Callable[[], None]:
        """Puts one run on the stream without waiting for it. Its tensors stay on the card."""
        options = Stop().options_without_graph
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        with self._translated():
            binding = self._bind_inputs(feeds)

        def enqueue() -> None:
            with self._translated():
                # Binding again lets go of the last results, whose shapes may depend on chance.
                for name in self.output_names:
                    binding.bind_output(name, *self._card)
                self._session.run_with_iobinding(binding, options)

        enqueue.feeds = feeds  # type: ignore[attr-defined]  # the binding borrows their memory
        return enqueue

    @property
    def _card(self) -> tuple[str, int]:
        return "cuda", self._settings.device

    def _binding(self) -> Any:
        binding = self._session.io_binding()
        for name, value in self._resident.items():
            binding.bind_ortvalue_input(name, value)
        return binding

    def _bind_inputs(self, feeds: Feeds) -> Any:
        binding = self._binding()
        for name, array in feeds.items():
            # This copies the input to wherever the nodes that read it run.
            binding.bind_ortvalue_input(name, to_ort(array))
        binding.synchronize_inputs()
        return binding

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
    # By default a MatMul by dequantised weights is fused into one that rounds its rows to int8.
    entries["session.qdq_matmulnbits_accuracy_level"] = "1"
    if settings.provider == "cuda":
        entries["session.record_ep_graph_assignment_info"] = "1"
        # Among the arena's blocks, weights would be rounded up and would keep it from shrinking.
        entries["session.use_device_allocator_for_initializers"] = "1"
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
        load_cuda_libraries()
        providers.insert(0, (_CUDA, _cuda_options(settings)))
    return ort.InferenceSession(model, options, providers=providers, enable_fallback=0)


def _cuda_options(settings: SessionSettings) -> dict[str, int | str]:
    options: dict[str, int | str] = {
        "device_id": settings.device,
        "use_tf32": int(settings.tf32),
        # A convolution remembers only its last shape, so a search by timing would run for each.
        "cudnn_conv_algo_search": "HEURISTIC",
        "enable_cuda_graph": int(settings.cuda_graphs),
    }
    optional = {"gpu_mem_limit": settings.max_device_bytes, "user_compute_stream": settings.stream}
    return options | {name: str(value) for name, value in optional.items() if value}


def _on_host(ports: Sequence[Any], places: Sequence[Any]) -> list[str]:
    return [port.name for port, place in zip(ports, places, strict=True) if place.name != "Cuda"]
