"""What NVIDIA's cuobjdump, which Triton ships, says of a cubin."""

import re
import subprocess
import tempfile

import triton


def dump(cubin: bytes, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def resources(cubin: bytes) -> dict[str, int]:
    """For each thread: REG, its registers; and STACK, the bytes that they spill to."""
    return {name: int(n) for name, n in re.findall(r"(\w+):(\d+)", dump(cubin, "-res-usage"))}
