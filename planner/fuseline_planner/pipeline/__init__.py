"""The way of a model, stage by stage. Start at `build.py`."""
