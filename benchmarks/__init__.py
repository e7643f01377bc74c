"""Measurements. Each module is a command: `python -m benchmarks.NAME --help`."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
