"""The engines, one to a file. Each is a matcher that turns a pattern into calls of kernels."""

from importlib import import_module

from fuseline_planner.contract.engines import ENGINE_NAMES
from fuseline_planner.partition.claims import Engine

ENGINES: dict[str, Engine] = {
    name: import_module(f"{__name__}.{name}").ENGINE for name in ENGINE_NAMES
}
