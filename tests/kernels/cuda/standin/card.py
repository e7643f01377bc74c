"""What the processes on one stand-in card share, in a folder: a log, its memory and its faults.

A test holds a `Card` to watch and disturb it from outside. The driver of each process holds one
too, to report to it.
"""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from fuseline_kernels.cuda.device import DRIVER_VARIABLE
from tests.kernels.cuda.standin.building import BUILD, library, named_libraries

FOLDER_VARIABLE = "CUDA_STANDIN_FOLDER"
MEMORY_BYTES = 32 << 30


class Copy(NamedTuple):
    size: int
    pinned: bool


@dataclass
class Activity:
    """What was asked of the card, in order. A graph's work is listed each time that it is launched,
    and not when it is captured."""

    launches: list[str] = field(default_factory=list)  # kernels launched one by one
    replayed: list[str] = field(default_factory=list)  # kernels launched by graphs
    graphs: list[int] = field(default_factory=list)  # for each launch of a graph, its nodes
    captures: list[int] = field(default_factory=list)  # for each capture, its nodes
    to_device: list[Copy] = field(default_factory=list)
    to_host: list[Copy] = field(default_factory=list)
    on_device: list[Copy] = field(default_factory=list)
    allocations: list[int] = field(default_factory=list)  # bytes of device memory
    refusals: list[str] = field(default_factory=list)
    pids: set[int] = field(default_factory=set)

    @property
    def kernels(self):
        return self.launches + self.replayed


class Card:
    def __init__(self, folder):
        self.folder, self._read = Path(folder), 0

    @classmethod
    def in_force(cls):
        folder = os.environ.get(FOLDER_VARIABLE)
        return cls(folder) if folder else None

    @property
    def environment(self):
        """Puts a Python process and its children on this card, with ORT's CUDA provider."""
        return {
            DRIVER_VARIABLE: str(library()),
            FOLDER_VARIABLE: str(self.folder),
            "LD_PRELOAD": ":".join(map(str, named_libraries())),
            "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR", str(BUILD / "triton")),
        }

    def activity(self, ignoring=()):
        """Since this was last called, of all processes but those with these ids."""
        with (self.folder / "log").open("a+b") as log:
            log.seek(self._read)
            lines = log.read().rpartition(b"\n")[0].splitlines()
        self._read += sum(len(line) + 1 for line in lines)
        activity = Activity()
        for pid, kind, value in map(json.loads, lines):
            if pid in ignoring:
                continue
            getattr(activity, kind).append(Copy(*value) if isinstance(value, list) else value)
            activity.pids.add(pid)
        return activity

    def record(self, kind, value):
        with (self.folder / "log").open("ab", buffering=0) as log:
            log.write(json.dumps([os.getpid(), kind, value]).encode() + b"\n")

    @property
    def memory(self):
        """The card's bytes. A test may change them at any time."""
        size = self._published("memory")
        return MEMORY_BYTES if size is None else size

    @memory.setter
    def memory(self, size):
        self._publish("memory", size)

    @property
    def multiprocessors(self):
        """None for as many as the real card has. With few, a build has few buckets to verify."""
        return self._published("multiprocessors")

    @multiprocessors.setter
    def multiprocessors(self, count):
        self._publish("multiprocessors", count)

    def held(self):
        """The bytes of device memory that each living process holds, by its id."""
        files = {int(path.suffix[1:]): path for path in self.folder.glob("held.*")}
        return {pid: int(path.read_text()) for pid, path in files.items() if _lives(pid)}

    def hold(self, size):
        self._publish(f"held.{os.getpid()}", size)

    def fault(self, pid="any"):
        """The next kernel of that process, or of any, makes an illegal access, which is sticky."""
        (self.folder / f"fault.{pid}").touch()

    def take_fault(self):
        for pid in (os.getpid(), "any"):
            try:
                (self.folder / f"fault.{pid}").unlink()
            except FileNotFoundError:
                continue
            return True
        return False

    def _published(self, name):
        path = self.folder / name
        return int(path.read_text()) if path.exists() else None

    def _publish(self, name, number):
        partial = self.folder / f"partial.{os.getpid()}"
        partial.write_text(str(number))
        partial.replace(self.folder / name)


def record(kind, value):
    if card := Card.in_force():
        card.record(kind, value)


def _lives(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
