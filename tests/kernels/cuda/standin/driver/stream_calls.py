"""The driver's calls for streams, events and graphs."""

import ctypes

from tests.kernels.cuda.standin.card import record
from tests.kernels.cuda.standin.driver.state import DEFAULT_STREAMS, DriverState, write
from tests.kernels.cuda.standin.errors import Code, require
from tests.kernels.cuda.standin.streams import (
    RELAXED,
    Capture,
    Event,
    Graph,
    Queue,
    RunnableGraph,
    Stream,
    later,
)

_NON_BLOCKING, _UNTIMED = 1, 2  # flags of a stream, and of an event


class StreamCalls(DriverState):
    def cuStreamCreate(self, handle, flags):
        context = self._context
        stream = Stream(context, context.default_queue)
        if flags & _NON_BLOCKING:
            stream.queue = Queue(context)
            context.queues.append(stream.queue)
        stream.handle = self._register(stream)
        write(handle, stream.handle)

    def cuStreamDestroy(self, handle):
        stream = self._find(handle, Stream)
        stream.queue.finish()
        if stream.queue is not stream.context.default_queue:
            stream.context.queues.remove(stream.queue)
        if stream.capture:
            self._captures.remove(stream.capture)
        del self.objects[handle]

    def cuStreamSynchronize(self, handle):
        stream = self._stream(handle)
        if stream.capture:
            stream.capture.refuse("waiting")
        self._unsafe("waiting")
        self._wait(stream.queue.finish)

    def cuStreamWaitEvent(self, handle, event, flags):
        stream, event = self._stream(handle), self._find(event, Event)
        same = stream.capture is event.capture
        require(same, Code.NOT_SUPPORTED, "the stand-in captures one stream alone")
        if not stream.capture:
            stream.submit(later(event.waiter()))

    def cuEventCreate(self, event, flags):
        write(event, self._register(Event(self._context, timed=not flags & _UNTIMED)))

    def cuEventRecord(self, event, stream):
        self._owned(event, Event).record(self._stream(stream))

    def cuEventSynchronize(self, event):
        self._unsafe("waiting")
        event = self._find(event, Event)
        require(not event.capture, Code.INVALID_VALUE, "the event was recorded in a capture")
        if event.place:
            event.place[0].only_timed = False
        self._wait(event.waiter())

    def cuLaunchHostFunc(self, handle, function, data):
        """Fuseline holds a stream with one only to time the kernels behind it, at sizes that
        would take the interpreter hours. So until somebody waits for an event of that stream, its
        kernels only advance the clock, and their outputs are left unwritten."""
        stream = self._stream(handle)
        stream.submit(later(lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(data)))
        stream.queue.only_timed = True

    def cuEventElapsedTime(self, milliseconds, *events):
        start, end = events = [self._owned(event, Event) for event in events]
        usable = all(event.timed and event.place and not event.capture for event in events)
        require(usable, Code.INVALID_HANDLE, "an event that is not timed, or not recorded")
        require(None not in (start.reached, end.reached), Code.NOT_READY, "nobody waited for it")
        write(milliseconds, end.reached - start.reached, ctypes.c_float)

    def cuEventDestroy(self, event):
        self._find(event, Event)
        del self.objects[event]

    def cuStreamBeginCapture(self, handle, mode):
        captured = handle not in DEFAULT_STREAMS
        require(captured, Code.STREAM_CAPTURE_UNSUPPORTED, "capturing the default stream")
        stream = self._stream(handle)
        require(not stream.capture, Code.ILLEGAL_STATE, "the stream is being captured already")
        stream.capture = Capture(mode)
        self._captures.append(stream.capture)

    def cuStreamIsCapturing(self, handle, status):
        capture = self._stream(handle).capture
        write(status, 1 + capture.broken if capture else 0, ctypes.c_int)

    def cuStreamEndCapture(self, handle, graph):
        stream = self._stream(handle)
        capture = stream.capture
        require(capture, Code.ILLEGAL_STATE, "the stream is not being captured")
        allowed = capture.ours or capture.mode == RELAXED
        require(allowed, Code.STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture")
        stream.capture = None
        self._captures.remove(capture)
        write(graph, 0)
        require(not capture.broken, Code.STREAM_CAPTURE_INVALIDATED, "a broken capture")
        record("captures", len(capture.nodes))
        write(graph, self._register(Graph(stream.context, capture.nodes)))

    def cuGraphInstantiateWithFlags(self, runnable, graph, flags):
        nodes = self._owned(graph, Graph).nodes
        write(runnable, self._register(RunnableGraph(self._context, nodes)))

    def cuGraphLaunch(self, runnable, handle):
        stream, nodes = self._stream(handle), self._owned(runnable, RunnableGraph).nodes
        if stream.capture:
            stream.capture.refuse("launching a graph")
        record("graphs", len(nodes))
        for node in nodes:
            stream.submit(node, replayed=True)

    def cuGraphDestroy(self, graph):
        self._find(graph, Graph)
        del self.objects[graph]

    cuGraphExecDestroy = cuGraphDestroy
