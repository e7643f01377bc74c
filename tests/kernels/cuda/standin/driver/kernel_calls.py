"""The driver's calls that load and launch kernels."""

import ctypes
import threading
from dataclasses import dataclass

from fuseline_kernels.cuda.specialization import Cubin
from tests.kernels.cuda.standin import tensor_maps
from tests.kernels.cuda.standin.card import Card, record
from tests.kernels.cuda.standin.driver.device_calls import GRID, SHARED_KIB
from tests.kernels.cuda.standin.driver.state import DriverState, write
from tests.kernels.cuda.standin.errors import Code, Refusal, require
from tests.kernels.cuda.standin.image import Image, read_image
from tests.kernels.cuda.standin.streams import Context


@dataclass(eq=False)
class Module:
    """It has one function, which shares its handle."""

    context: Context
    image: Image
    shared_limit: int = 48 * 1024


@dataclass(frozen=True)
class Started:
    entry: str
    device: int
    stream: int
    thread: int
    grid: tuple[int, int, int]
    cubin: Cubin


class KernelCalls(DriverState):
    def cost(self, started):
        """A kernel's milliseconds. A test may replace this."""
        return 0.01

    def cuModuleLoadData(self, module, address):
        context, image = self._context, read_image(address)
        built, card = image.capability, context.capability
        runs = built == card or built // 10 == card // 10 == 8 and built < card  # noqa: RUF021
        require(runs, Code.NO_BINARY_FOR_GPU, f"code for sm_{built} on sm_{card}")
        write(module, self._register(Module(context, image)))

    def cuModuleUnload(self, module):
        self._owned(module, Module)
        del self.objects[module]

    def cuModuleGetFunction(self, function, module, name):
        entry = ctypes.string_at(name).decode()
        require(entry == self._owned(module, Module).image.entry, Code.NOT_FOUND, entry)
        write(function, module)

    def cuFuncSetAttribute(self, function, attribute, value):
        module = self._owned(function, Module)
        most = SHARED_KIB[module.context.capability] * 1024
        require(attribute == 8 and value <= most, Code.INVALID_VALUE, "too much shared memory")
        module.shared_limit = value

    def cuTensorMapEncodeTiled(self, *words):
        tensor_maps.encode(self._context.capability, *words)

    def cuLaunchKernel(self, function, *words):
        grid, block, (shared, stream, parameters, _) = words[:3], words[3:6], words[6:]
        module = self._owned(function, Module)
        image, context = module.image, module.context
        fits = all(0 < blocks <= most for blocks, most in zip(grid, GRID, strict=True))
        require(fits, Code.INVALID_VALUE, f"a grid of {grid}")
        required = (image.threads, 1, 1)
        require(block == required, Code.INVALID_VALUE, f"a block of {block}, not {required}")
        require(image.registers * block[0] <= 65536, Code.LAUNCH_OUT_OF_RESOURCES, "registers")
        require(shared <= module.shared_limit, Code.INVALID_VALUE, "shared memory not opted in to")
        # The list has no length, so one that is too short leads a real driver astray too.
        places = (ctypes.c_void_p * len(image.parameter_bytes)).from_address(parameters)
        values = list(map(ctypes.string_at, places, image.parameter_bytes))

        def start(stream, replayed):
            thread = threading.get_ident()
            started = Started(image.entry, context.device, stream.handle, thread, grid, image.cubin)
            self.launches.append(started)
            record("replayed" if replayed else "launches", image.entry)
            stream.queue.put(lambda: context.advance(self.cost(started)))
            if not stream.queue.only_timed:
                stream.queue.put(run)

        def run():
            try:
                card = Card.in_force()
                require(not (card and card.take_fault()), Code.ILLEGAL_ADDRESS, "a test's fault")
                _execute(image.cubin, grid, shared, values, context.memory)
            except Refusal as fault:
                raise Refusal(fault.code, f"in {image.entry}, {fault.detail}") from None

        self._stream(stream).submit(start)


def _execute(cubin, grid, shared, values, memory):
    from tests.kernels.cuda.standin import interpreter  # late: Triton is slow to import

    require(shared >= cubin.shared_bytes, Code.ILLEGAL_ADDRESS, "too little shared memory")
    parameters = iter(values[:-2])  # less Triton's two pointers to scratch
    interpreter.run(cubin, grid, parameters, memory)
    assert next(parameters, None) is None, "the cubin has more parameters than its source"
