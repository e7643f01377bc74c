"""Prints the shell commands that put later Python processes on a new stand-in card."""

import shlex
import tempfile

from tests.kernels.cuda.standin.card import Card

for name, value in Card(tempfile.mkdtemp(prefix="standin-")).environment.items():
    print(f"export {name}={shlex.quote(value)}")
