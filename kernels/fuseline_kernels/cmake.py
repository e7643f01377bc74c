"""Prints the manifest as CMake commands, for the processor that is named on the command line."""

import sys
from collections.abc import Iterable, Iterator

from fuseline_kernels import manifest


def _list(items: Iterable[str]) -> str:
    return "[==[" + ";".join(dict.fromkeys(items)) + "]==]"


def _paths(names: Iterable[str]) -> str:
    return _list((manifest.path().parent / name).as_posix() for name in names)


def commands(processor: str) -> Iterator[str]:
    catalogue = manifest.load()
    yield f"set(library_sources {_paths(catalogue.library.sources)})"
    yield f"set(library_includes {_paths(catalogue.library.includes)})"
    yield f"set(library_flags {_list(catalogue.library.flags)})"
    kernels = {name: each for name, each in catalogue.kernels.items() if each.backend == "cpu"}
    for name, own in catalogue.instruction_sets.items():
        base = catalogue.instruction_sets[own.extends or name]
        if processor not in (base.processors or [processor]):
            continue
        yield f"list(APPEND instruction_sets {name})"
        yield f"set({name}_flags {_list([*base.flags, *own.flags])})"
        for entry, kernel in kernels.items():
            if kernel.integer_products or not own.extends:
                compiled = [file for file in kernel.dependencies if file.endswith(".cpp")]
                yield f"list(APPEND {name}_kernels {entry.removeprefix('cpu_')})"
                yield f"list(APPEND {name}_sources {_paths([*kernel.sources, *compiled])})"
    for kernel in kernels.values():
        yield (
            f"foreach(source IN ITEMS {_paths(kernel.sources)})\n"
            "  set_source_files_properties(${source} PROPERTIES"
            f" COMPILE_OPTIONS {_list(kernel.flags)}"
            f" INCLUDE_DIRECTORIES {_paths(kernel.includes)})\nendforeach()"
        )


if __name__ == "__main__":
    print(*commands(sys.argv[1]), sep="\n")
