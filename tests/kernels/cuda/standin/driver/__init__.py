"""The driver's calls, with the checks that a real one makes.

As on a card, a kernel's fault shows only when somebody waits. With a `Card` in force it is sticky.
Without one it is then forgotten, so that one test process can provoke many.
"""

from tests.kernels.cuda.standin.driver.device_calls import DeviceCalls
from tests.kernels.cuda.standin.driver.kernel_calls import KernelCalls
from tests.kernels.cuda.standin.driver.memory_calls import MemoryCalls
from tests.kernels.cuda.standin.driver.stream_calls import StreamCalls


class Driver(DeviceCalls, KernelCalls, MemoryCalls, StreamCalls):
    pass


DRIVER = Driver()
