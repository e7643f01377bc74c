"""The stages of a build, in order. Start at `build.py`."""
