"""One recipe on this machine: its built model, and the pool that runs it."""

import asyncio
import logging
import time
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from msgspec.structs import replace

from fuseline_planner.contract.plan import Fallback
from fuseline_planner.contract.signature import Signature
from fuseline_service import tracing
from fuseline_service.building.builder import Builder
from fuseline_service.building.device import choose_devices
from fuseline_service.building.messages import DeviceInfo
from fuseline_service.errors import ServiceError
from fuseline_service.metrics import Metrics
from fuseline_service.models.config.choices import queue_policy
from fuseline_service.models.config.interface import Interface
from fuseline_service.models.config.warm_up import warm_up
from fuseline_service.serving.batching import BatchRules, default_budget
from fuseline_service.serving.capacity import Capacity
from fuseline_service.serving.crashes import Crashes, replay_on_source
from fuseline_service.serving.executions import Executions
from fuseline_service.serving.memory import CardMemory, Footprint, WorkerMemory
from fuseline_service.serving.pool import WorkerPool
from fuseline_service.serving.usage import Usage
from fuseline_service.serving.worker import Worker, start_worker
from fuseline_service.settings import Settings
from fuseline_service.store.data_dir import DataDir
from fuseline_service.store.records import BuildRecipe, BuiltModel, ModelSettings, TritonConfig
from fuseline_service.text.templates import TemplateRenderer
from fuseline_service.text.tokenizer import TextTokenizer
from fuseline_service.worker.limits import weight_bytes
from fuseline_service.worker.messages import Load
from fuseline_service.worker.step_messages import Stepped
from fuseline_service.worker.warming import warm_up_headers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Machine:
    """What all deployments share."""

    data: DataDir
    devices: tuple[DeviceInfo, ...]  # all alike, so one built model suits them all
    settings: Settings
    builder: Builder
    metrics: Metrics

    @cached_property
    def capacity(self) -> Capacity:
        return Capacity(self.settings.max_loaded_models)

    @cached_property
    def templates(self) -> TemplateRenderer:
        return TemplateRenderer()

    @cached_property
    def memory(self) -> WorkerMemory:
        limit = self.settings.max_total_worker_bytes
        if "max_total_worker_bytes" not in self.settings.model_fields_set:
            limit = max(limit, self.settings.max_worker_bytes)  # or raising that would do nothing
        return WorkerMemory(limit)

    @cached_property
    def cards(self) -> dict[int, CardMemory]:
        return {device.index: CardMemory() for device in self.devices if device.kind == "cuda"}

    @property
    def device(self) -> DeviceInfo:
        return self.devices[0]

    async def on_the_cpu(self) -> "Machine":
        """This machine with the CPU as its device. The two share their limits on workers."""
        devices = await choose_devices("cpu", self.settings.threads)
        builder = self.builder.for_device(devices[0])
        other = Machine(self.data, devices, self.settings, builder, self.metrics)
        vars(other).update(capacity=self.capacity, memory=self.memory, templates=self.templates)
        return other

    def budget(self, settings: ModelSettings) -> int:
        """The most tokens that one batch may hold."""
        return settings.max_batch_tokens or default_budget(self.device.kind, self.settings.threads)


class Deployment:
    def __init__(
        self, machine: Machine, name: str, recipe: BuildRecipe, config: TritonConfig | None = None
    ) -> None:
        self.machine = machine
        self._name = name
        self._recipe = recipe
        self._settings = ModelSettings()
        self._config = config
        # Set if a later release stored the version. It is left in the record for that release.
        self.unsupported: ServiceError | None = None
        try:
            recipe.parsed_options()
        except ServiceError as error:
            self.unsupported = error
        self.number: int | None = None  # of the version, once it is recorded
        self.pool = WorkerPool(
            name,
            self._start_worker,
            lambda: machine.metrics.worker_restarted(name),
            self._count_run,
            machine.capacity,
            machine.settings.max_response_bytes,
        )
        self._crashes = Crashes()
        self._footprint: Footprint | None = None  # of its last worker, just after it loaded
        self._retired: Fallback | None = None  # why the source model serves, if it does
        self.executions = Executions()
        self.usage = Usage()
        self.built: BuiltModel | None = None
        self.rules = BatchRules(budget=1)
        # Its workers hold the tokenizer, so that an idle version gives that memory back too.
        self._tokenizer: Callable[[], TextTokenizer | None] = lambda: None
        self.stage = "waiting"  # how far its first worker has come
        self.plan_cached = False
        self.build_seconds = 0.0
        self.fallbacks: Counter[tuple[str, str]] = Counter()  # partitions, by engine and code

    async def load(self) -> BuiltModel:
        """Build the model if the cache lacks it, and start its workers."""
        await self.pool.load()
        assert self.built
        return self.built

    @cached_property
    def interface(self) -> Interface | None:
        """The inputs and outputs as the config has them. Raises if it does not fit the model."""
        assert self.built
        return Interface(self._config, self.built.signature) if self._config else None

    @property
    def signature(self) -> Signature:
        """The inputs and outputs that clients see. The model must be built."""
        assert self.built
        return (self.interface or self.built).signature

    def device_of(self, copy: int) -> DeviceInfo:
        devices, cards = self.machine.devices, self._config.cards if self._config else []
        named = (device for device in devices if device.index in cards[copy : copy + 1])
        return next(named, devices[copy % len(devices)])

    async def tokenizer(self) -> TextTokenizer:
        """Loads the model if need be. The model must have text tasks."""
        while (tokenizer := self._tokenizer()) is None:
            await self.load()
        return tokenizer

    def set_config(self, config: TritonConfig | None) -> None:
        """Call `configure` afterwards."""
        if config != self._config:
            self._config = config
            vars(self).pop("interface", None)

    def configure(self, settings: ModelSettings) -> None:
        self._settings = settings
        self.pool.set_copies(settings.workers)
        if built := self.built:
            plan, kind = built.plan, self.machine.device.kind
            budget = self.machine.budget(settings)
            padding = plan.padding
            if padding and self._retired:  # the source model works on masked tokens too
                padding = padding.model_copy(update={"skipped": False})
            fields = self._config.fields if self._config else {}
            rows, queue = fields.get("max_batch_size", 0), queue_policy(fields)
            self.rules = BatchRules.of(built.signature, plan.batching, padding, kind, budget, rows)
            rejects = queue.get("timeout_action") != "DELAY"
            wait = queue.get("default_timeout_microseconds", 0) / 1e6 if rejects else 0
            self.pool.set_rules(self.rules, wait)

    async def recall(self) -> None:
        """Learn the plan from the cache if it is there, building and starting nothing."""
        if built := await asyncio.to_thread(self.machine.builder.cache.get, self._recipe):
            self._adopt(built, plan_cached=True)

    def _adopt(self, built: BuiltModel, plan_cached: bool) -> None:
        self.plan_cached = plan_cached
        self.machine.metrics.plan_cache_asked(hit=plan_cached)
        self._follow(built)

    def _follow(self, built: BuiltModel) -> None:
        if self._retired:
            built = built.model_copy(update={"plan": built.plan.without_kernels(self._retired)})
        self.built = built
        self.fallbacks = Counter(
            (part.engine, part.fallback.code) for part in built.plan.partitions if part.fallback
        )
        self.configure(self._settings)

    def _reach(self, stage: str) -> None:
        self.stage = stage

    def _count_run(self, rows: int, seconds: float) -> None:
        self.executions.add(rows, seconds)
        self.machine.metrics.ran(self._name, self.number, rows)

    def _count_step(self, stepped: Stepped) -> None:
        if stepped.sequences:
            self.machine.metrics.ran(self._name, self.number, stepped.sequences)
        for event in stepped.graph_events:
            self.machine.metrics.cuda_graph(self._name, event)

    async def _check_out(self, folder: Path) -> bool:
        cache = self.machine.builder.cache
        return self.built is not None and await asyncio.to_thread(
            cache.check_out, self._recipe, self.built, folder
        )

    @asynccontextmanager
    async def _start_worker(self, copy: int) -> AsyncIterator[Worker]:
        if self.unsupported:
            raise self.unsupported
        machine, device = self.machine, self.device_of(copy)
        async with machine.data.scratch() as scratch:
            # A check-out that finds damage drops the entry, so `obtain` then builds afresh.
            for attempt in range(3):
                if await self._check_out(folder := scratch / f"built-{attempt}"):
                    break
                if attempt == 2:
                    message = "the built model is damaged each time it is read back; check the disk"
                    raise ServiceError("damaged_store", message)
                start = time.monotonic()
                with tracing.build(self._name, self._reach) as on_stage:
                    self._adopt(*await machine.builder.obtain(self._recipe, on_stage))
                self.build_seconds = time.monotonic() - start
            assert self.built
            interface = self.interface
            self._reach("warming up")
            load = Load(
                built=str(folder),
                store=str(machine.data.store.objects.root),
                upload=self._recipe.upload,
                source=str(scratch / "source"),
                link_source=self.built.linkable,
                threads=machine.settings.threads,
                device=device.index,
                abandoned=str(scratch / "abandoned"),
                warm_up=warm_up_headers(self.built.signature, self.built.plan.verification.shapes),
                max_bytes=machine.settings.max_worker_bytes,
                max_response_bytes=machine.settings.max_response_bytes,
                max_device_bytes=machine.settings.max_device_bytes or 0,
            )
            tokenizer = await self._load_tokenizer(folder)
            expected = self._footprint or await asyncio.to_thread(Footprint.estimate, folder)
            async with (
                machine.memory.reserve(self.pool, copy, expected) as reservation,
                self._admitted(load, copy) as worker,
            ):
                worker.on_graph_event = partial(machine.metrics.cuda_graph, self._name)
                if worker.streams is not None:
                    worker.streams.on_step = self._count_step
                if interface and (
                    runs := await warm_up(worker, interface, machine.settings.max_request_bytes)
                ):
                    worker.warm_up = f"is warm, after {runs} runs of its config's samples"
                self._footprint = machine.memory.measure(reservation, worker.pid)
                log.info("model %r: a worker on %s %s", self._name, device.name, worker.warm_up)
                yield worker
            del tokenizer

    async def _load_tokenizer(self, folder: Path) -> TextTokenizer | None:
        text = self.built.plan.text if self.built else None
        if not (text and text.tasks and text.max_length):
            return None
        tokenizer = self._tokenizer() or await asyncio.to_thread(
            TextTokenizer, folder, text.max_length
        )
        self._tokenizer = weakref.ref(tokenizer)
        return tokenizer

    def _admitted(self, load: Load, copy: int) -> AbstractAsyncContextManager[Worker]:
        start = partial(self._planned_or_source, load)
        if (card := self.machine.cards.get(load.device)) is None:
            return start()
        return card.admit(self.pool, copy, weight_bytes(Path(load.built)), start)

    @asynccontextmanager
    async def _planned_or_source(self, load: Load) -> AsyncIterator[Worker]:
        assert self.built
        source, crash = replace(load, our_kernels=False), self._crashes.take_suspect()
        if crash and self.built.plan.counts.applied:
            async with AsyncExitStack() as trial:
                reason = None
                with suppress(ServiceError):  # then our kernels are not to blame
                    worker = await trial.enter_async_context(start_worker(source))
                    reason = await replay_on_source(crash, worker)
                if reason:
                    self._retire_kernels(reason)
                    yield worker
                    return
            log.warning("model %r keeps its plan, since its source model fails too", self._name)
        async with start_worker(source if self._retired else load, self._crashes.add) as worker:
            worker.keeps_runs = bool(self._crashes.recent)
            yield worker

    def _retire_kernels(self, reason: Fallback) -> None:
        assert self.built
        log.error("model %r: %s", self._name, reason.message)
        self._retired = reason
        self._follow(self.built)
        self.pool.retire_kernels()
