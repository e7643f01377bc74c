"""The stand-in refuses what a real driver would, or its silence would prove nothing."""

import ctypes
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import replace

import pytest

from benchmarks.conformance.cuda_accuracy import everywhere
from benchmarks.conformance.cuda_cases import CASES
from fuseline_kernels import targets
from fuseline_kernels.cuda.device import Driver
from fuseline_kernels.extents import evaluate
from fuseline_kernels.program import Pointer, TensorMap
from fuseline_kernels.support import Unavailable
from tests.kernels.cuda.standin import CAPABILITIES, ROOT
from tests.kernels.cuda.standin.tensor_maps import MAP_BYTES

SIZES = {"n": 5}
OUT = 10  # the first output follows two maps, each with two sizes and two strides


class Launch:
    """A GEMM that needs tensor maps and over 48 KiB of shared memory, launched by hand."""

    def __init__(self):
        self.driver, backend = Driver(), targets.select("sm_90")
        problem = CASES["linear-aligned"].problem
        program = backend.build(problem, everywhere(backend.candidates(problem, "auto")[0]))
        (bucket,) = program.buckets
        self.code = bucket.launches[0].code
        self.driver.make_current(0)
        self.module = self.handle("cuModuleLoadData", self.code.cubin)
        self.function = self.handle("cuModuleGetFunction", self.module, b"linear")
        self.allow(self.code.shared_bytes)
        sizes = {
            space: [tensor.empty(SIZES).nbytes for tensor in getattr(program, f"{space}s")]
            for space in ("input", "weight", "output")
        } | {"workspace": [evaluate(size, SIZES) for size in bucket.workspace]}
        self.arguments = [
            self.allocate(sizes[each.space][each.slot])
            if isinstance(each, Pointer)
            else replace(each, start=self.allocate(sizes[each.start.space][each.start.slot]))
            if isinstance(each, TensorMap)
            else evaluate(each or 0, SIZES)
            for each in bucket.launches[0].arguments
        ]
        self.grid = [evaluate(blocks, SIZES) for blocks in self.code.grid]
        self.block, self.shared, self.stream = [self.code.block, 1, 1], self.code.shared_bytes, None

    def handle(self, function, *arguments):
        result = c_void_p()
        self.driver.call(function, byref(result), *arguments)
        return result

    def allocate(self, size):
        return self.handle("cuMemAlloc_v2", c_size_t(size)).value

    def allow(self, shared_bytes):
        self.driver.call("cuFuncSetAttribute", self.function, 8, shared_bytes)

    def encode(self, given):
        room = ctypes.create_string_buffer(MAP_BYTES + 64)
        encoded = (ctypes.c_char * MAP_BYTES).from_buffer(room, -ctypes.addressof(room) % 64)
        shape = (c_uint64 * 2)(*(evaluate(size, SIZES) for size in given.shape))
        axes = (shape, (c_uint64 * 1)(given.strides[1]), (c_uint32 * 2)(*given.box))
        tensor = (given.data_type, 2, c_uint64(given.start), *axes, (c_uint32 * 2)(1, 1))
        self.driver.call("cuTensorMapEncodeTiled", encoded, *tensor, 0, given.swizzle, 2, 0)
        return encoded

    def start(self):
        values = [
            self.encode(each) if isinstance(each, TensorMap) else c_uint64(each)
            for each in self.arguments
        ]
        places = (c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = map(ctypes.c_uint, (*self.grid, *self.block, self.shared))
        self.driver.call("cuLaunchKernel", self.function, *shape, self.stream, places, None)

    def wait(self):
        self.driver.call("cuStreamSynchronize", self.stream)


@pytest.fixture
def launch(standin):
    return Launch()


def refused(text):
    return pytest.raises(Unavailable, match=text)


def test_a_right_launch_runs(launch, standin):
    launch.start()
    launch.wait()
    assert [each.entry for each in standin.launches] == ["linear"]


@pytest.mark.parametrize("grid", [(0, 1, 1), (2**31, 1, 1), (1, 65536, 1), (1, 1, 65536)])
def test_a_grid_outside_the_limits_is_refused(launch, grid):
    launch.grid = grid
    with refused("INVALID_VALUE: a grid of"):
        launch.start()


@pytest.mark.parametrize("block", [(32, 1, 1), (2048, 1, 1), (128, 2, 1)])
def test_another_block_than_the_cubins_is_refused(launch, block):
    launch.block = block
    with refused("INVALID_VALUE: a block of"):
        launch.start()


def test_shared_memory_must_be_opted_in_to_and_within_the_cards(launch):
    launch.allow(48 * 1024)
    with refused("INVALID_VALUE: shared memory not opted in"):
        launch.start()
    with refused("INVALID_VALUE: too much shared memory"):
        launch.allow(228 * 1024)


def test_too_little_shared_memory_faults(launch):
    launch.shared -= 1024
    launch.start()
    with refused("ILLEGAL_ADDRESS: in linear, too little shared memory"):
        launch.wait()


@pytest.mark.parametrize(
    ("position", "change", "fault"),
    [
        (OUT, lambda out: out + 4, "MISALIGNED_ADDRESS"),
        (OUT + 1, lambda width: width + 1, "MISALIGNED_ADDRESS"),
        (OUT, lambda out: out + 16, "ILLEGAL_ADDRESS"),
        (OUT, lambda out: id(SIZES) // 16 * 16, "ILLEGAL_ADDRESS"),
        (0, lambda x: replace(x, start=x.start + 16), "ILLEGAL_ADDRESS"),
        (0, lambda x: replace(x, box=(x.box[0], x.box[1] // 2)), "LAUNCH_FAILED"),
        (0, lambda x: replace(x, swizzle=0), "LAUNCH_FAILED"),
        (0, lambda x: replace(x, data_type=6), "LAUNCH_FAILED"),
    ],
    ids=["pointer", "width", "store", "host memory", "load", "box", "swizzle", "type"],
)
def test_a_bad_argument_faults_when_somebody_waits(launch, position, change, fault):
    launch.arguments[position] = change(launch.arguments[position])
    launch.start()
    with refused(fault):
        launch.wait()


@pytest.mark.parametrize(
    "change",
    [{"start": 8}, {"shape": (72, 0)}, {"strides": (0, 296)}, {"box": (32, 512)}, {"box": (64, 8)}],
)
def test_a_tensor_map_outside_the_drivers_rules_is_refused(launch, change):
    with refused("INVALID_VALUE: a tensor map's"):
        launch.encode(replace(launch.arguments[0], **change))


def test_a_thread_without_a_context_is_refused(launch):
    with ThreadPoolExecutor(1) as thread, refused("INVALID_CONTEXT"):
        thread.submit(launch.start).result()


def test_another_contexts_function_stream_or_memory_is_refused(launch):
    launch.driver.make_current(CAPABILITIES.index(100))  # another card with TMA
    stream, memory = launch.handle("cuStreamCreate", 1), launch.allocate(4096)
    with refused("INVALID_HANDLE: another context's Module"):
        launch.start()
    launch.driver.make_current(0)
    launch.arguments[0] = replace(launch.arguments[0], start=memory)
    launch.start()
    with refused("ILLEGAL_ADDRESS"):
        launch.wait()
    launch.stream = stream
    with refused("INVALID_HANDLE: another context's Stream"):
        launch.start()


def test_an_unloaded_function_or_an_unknown_name_is_refused(launch):
    with refused("NOT_FOUND"):
        launch.handle("cuModuleGetFunction", launch.module, b"norm")
    launch.driver.call("cuModuleUnload", launch.module)
    with refused("INVALID_HANDLE"):
        launch.start()


def test_a_damaged_cubin_or_another_architectures_is_refused(launch):
    damaged = bytearray(launch.code.cubin)
    damaged[2000] ^= 1
    with refused("INVALID_IMAGE"):
        launch.handle("cuModuleLoadData", bytes(damaged))
    launch.driver.make_current(1)
    with refused("NO_BINARY_FOR_GPU"):
        launch.handle("cuModuleLoadData", launch.code.cubin)


def test_an_empty_or_vast_allocation_or_a_copy_past_the_end_is_refused(launch):
    with refused("INVALID_VALUE"):
        launch.allocate(0)
    with refused("OUT_OF_MEMORY"):
        launch.allocate(2**40)
    with refused("INVALID_VALUE"):
        launch.driver.call("cuMemcpyHtoD_v2", c_uint64(launch.allocate(8)), bytes(9), c_size_t(9))


def test_the_documented_switch_works_in_a_fresh_process_which_must_start_the_driver(tmp_path):
    command = [sys.executable, "-m", "tests.kernels.cuda.standin"]
    exports = subprocess.check_output(command, cwd=ROOT, text=True)
    script = (
        "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuDeviceGetCount(None));"
        "from fuseline_kernels import targets; print(targets.select('cuda:2').hardware)"
    )
    shell = exports + shlex.join([sys.executable, "-c", script])
    said = subprocess.check_output(["sh", "-c", shell], cwd=tmp_path)
    assert said.decode().splitlines() == ["3", "Stand-in sm_86"]  # 3 is NOT_INITIALIZED
