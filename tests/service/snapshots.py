"""Runs the service, and copies its store before each change, as `kill -9` would leave it."""

import itertools
import runpy
import shutil
import sys
import threading
from contextlib import suppress

numbers, one_at_a_time = itertools.count(), threading.Lock()


def snapshot(event, arguments):
    if event in ("os.rename", "os.link", "os.remove") and "data/store/" in str(arguments):
        with one_at_a_time, suppress(shutil.Error):  # a file that another thread has just moved
            shutil.copytree("data/store", f"snapshots/{next(numbers):04}/store")


if __name__ == "__main__":
    sys.addaudithook(snapshot)
    runpy.run_module("fuseline_service", run_name="__main__")
