"""ORT's own CUDA provider on the stand-in runtime: our nodes run there, and its kernels fail."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_size_t, c_void_p

import numpy as np
import onnxruntime as ort
import pytest

import fuseline_kernels
from fuseline_kernels import targets
from tests.kernels.cuda.standin import ROOT, library
from tests.kernels.cuda.standin.driver import DRIVER
from tests.kernels.cuda.standin.errors import Code
from tests.kernels.cuda.standin.streams import GLOBAL, RELAXED, THREAD_LOCAL
from tests.planner.building import Workshop, normal, parse
from tests.planner.nets import Net

pytestmark = pytest.mark.usefixtures("card")

X = normal(5, 32)
TO_DEVICE, TO_HOST, NON_BLOCKING = 1, 2, 1


def session(model, **provider):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.register_custom_ops_library(fuseline_kernels.library_path())
    providers = [("CUDAExecutionProvider", provider)]
    return ort.InferenceSession(model, options, providers=providers, enable_fallback=0)


@pytest.fixture
def norm(card, tmp_path):
    """Builds a model of one node of ours, and gives its path and what it should compute."""

    def build(target="sm_90"):
        net = Net()
        y = net.rms_norm(net.input("x", "n", 32), 32)
        workshop = Workshop(tmp_path, net.model(y))
        workshop.build(backend=targets.select(target))
        return workshop.output / "model.onnx", lambda x: workshop.expected({"x": x})[y.name]

    return build


@pytest.mark.parametrize(("device", "target"), [(0, "sm_90"), (1, "sm_80")])
def test_our_node_runs_on_the_providers_card_and_stream(card, norm, device, target):
    path, expected = norm(target)
    loaded = session(path, device_id=device)
    card.activity()
    np.testing.assert_allclose(loaded.run(None, {"x": X})[0], expected(X), rtol=1e-5)
    activity, launch = card.activity(), DRIVER.launches[-1]
    assert activity.launches == ["norm"]
    assert activity.to_device == activity.to_host == [(X.nbytes, False)]
    assert launch.device == device and launch.stream


def test_our_node_is_captured_and_a_replay_reads_the_captured_addresses(card, norm):
    path, expected = norm()
    loaded = session(path, enable_cuda_graph=1)
    x, y, other = (ort.OrtValue.ortvalue_from_numpy(X, "cuda") for _ in range(3))
    binding = loaded.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output(loaded.get_outputs()[0].name, y)
    loaded.run_with_iobinding(binding)
    assert card.activity().captures == [1]

    x.update_inplace(X + 1)
    binding.bind_ortvalue_input("x", other)
    loaded.run_with_iobinding(binding)
    np.testing.assert_allclose(y.numpy(), expected(X + 1), rtol=1e-5)
    activity = card.activity()
    assert (activity.graphs, activity.replayed, activity.launches) == ([1], ["norm"], [])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Relu(x)", "no kernel image is available"),
        ("Softmax(x)", "no kernel image is available"),
        ("MatMul(x, x)", "CUBLAS failure"),
        ("Conv(x, x)", "(?i)cudnn"),
    ],
)
def test_orts_own_kernels_fail_loudly_and_leave_the_card_usable(norm, node, message):
    model = parse(f"(float[2, 2, 4, 4] x) => (float[a, b, c, d] y) {{ y = {node} }}")
    with pytest.raises(Exception, match=message):
        session(model.SerializeToString()).run(None, {"x": normal(2, 2, 4, 4)})
    path, expected = norm()
    np.testing.assert_allclose(session(path).run(None, {"x": X})[0], expected(X), rtol=1e-5)


def test_a_full_card_fails_one_run(card, norm):
    path, expected = norm()
    loaded, card.memory = session(path), 8 << 20
    with pytest.raises(Exception, match=r"Failed to allocate|out of memory"):
        loaded.run(None, {"x": np.zeros((1 << 17, 32), np.float32)})
    np.testing.assert_allclose(loaded.run(None, {"x": X})[0], expected(X), rtol=1e-5)
    assert 0 < sum(card.held().values()) <= card.memory


def test_a_fault_is_sticky_and_is_seen_from_outside_the_process(card):
    script = """if True:
        from tests.kernels.cuda.test_standin import Launch
        launch = Launch()
        launch.start()
        for call in (launch.wait, launch.start, lambda: launch.allocate(8)):
            try:
                call()
            except Exception as error:
                print(error)
    """
    card.fault()
    said = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert said.count("an illegal memory access was encountered") == 3
    assert len(card.activity().launches) == 1
    assert not card.held()


class Cuda:
    """The runtime, called by hand, with a stream and 16 bytes on the card and in pinned memory."""

    def __init__(self):
        self.library = ctypes.CDLL(library())
        self.stream = self.handle("cudaStreamCreateWithFlags", NON_BLOCKING)
        self.device = self.handle("cudaMalloc", c_size_t(16))
        self.pinned = self.handle("cudaMallocHost", c_size_t(16))
        self.host = (ctypes.c_char * 16).from_address(self.pinned.value)

    def __getattr__(self, name):
        return getattr(self.library, f"cuda{name}")

    def handle(self, function, *arguments):
        result = c_void_p()
        assert getattr(self.library, function)(byref(result), *arguments) == 0
        return result

    def copy(self, target, source, kind, stream=None):
        return self.MemcpyAsync(target, source, c_size_t(16), kind, stream or self.stream)

    def end_capture(self):
        return self.StreamEndCapture(self.stream, byref(c_void_p()))


@pytest.fixture
def cuda(card):
    return Cuda()


def test_a_copy_of_pinned_memory_runs_only_when_somebody_waits(cuda):
    cuda.host.value = b"early"
    cuda.copy(cuda.device, cuda.pinned, TO_DEVICE)
    cuda.host.value = b"late"
    cuda.StreamSynchronize(cuda.stream)
    cuda.host.value = b"stale"
    cuda.copy(cuda.pinned, cuda.device, TO_HOST)
    assert cuda.host.value == b"stale"
    cuda.StreamSynchronize(cuda.stream)
    assert cuda.host.value == b"late"


@pytest.mark.parametrize("waits", [True, False])
def test_a_stream_sees_anothers_work_only_after_its_event(cuda, waits):
    other = cuda.handle("cudaStreamCreateWithFlags", NON_BLOCKING)
    event, result = cuda.handle("cudaEventCreate"), ctypes.create_string_buffer(16)
    cuda.copy(cuda.device, b"sixteen bytes...", TO_DEVICE, other)
    cuda.EventRecord(event, other)
    if waits:
        cuda.StreamWaitEvent(cuda.stream, event, 0)
    cuda.copy(result, cuda.device, TO_HOST)
    assert (result.raw == b"sixteen bytes...") == waits


def test_an_event_has_a_time_only_once_it_is_reached(cuda):
    start, end = (cuda.handle("cudaEventCreate") for _ in range(2))
    cuda.EventRecord(start, cuda.stream)
    cuda.copy(cuda.device, cuda.pinned, TO_DEVICE)
    cuda.EventRecord(end, cuda.stream)
    assert cuda.EventElapsedTime(byref(c_float()), start, end) == Code.NOT_READY
    cuda.EventSynchronize(end)
    assert cuda.EventElapsedTime(byref(c_float()), start, end) == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda cuda: cuda.Malloc(byref(c_void_p()), c_size_t(8)),
        lambda cuda: cuda.Free(cuda.device),
        lambda cuda: cuda.StreamSynchronize(cuda.stream),
        lambda cuda: cuda.DeviceSynchronize(),
        lambda cuda: cuda.copy(cuda.device, bytes(16), TO_DEVICE),
    ],
    ids=["allocate", "free", "wait", "wait for all", "pageable copy"],
)
def test_an_unsafe_call_breaks_a_capture(cuda, call):
    cuda.StreamBeginCapture(cuda.stream, GLOBAL)
    assert call(cuda) == Code.STREAM_CAPTURE_UNSUPPORTED
    assert cuda.end_capture() == cuda.GetLastError() == Code.STREAM_CAPTURE_INVALIDATED
    assert call(cuda) == 0


@pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED])
def test_another_thread_breaks_only_a_global_capture(cuda, mode):
    cuda.StreamBeginCapture(cuda.stream, mode)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(cuda.Malloc, byref(c_void_p()), c_size_t(8)).result()
    assert cuda.end_capture() == (Code.STREAM_CAPTURE_INVALIDATED if mode == GLOBAL else 0)
    cuda.GetLastError()


def test_a_call_that_the_standin_lacks_fails(card, cuda):
    assert cuda.MemPoolTrimTo(None, 0) == cuda.GetLastError() == Code.NOT_SUPPORTED
    assert "lacks cudaMemPoolTrimTo" in card.activity().refusals[-1]
