"""The small and the large request that timings are taken at."""

from fuseline_planner.probes.sizes import Scale

SMALL = Scale(1, 16)
LARGE = {"cpu": Scale(2, 128), "cuda": Scale(8, 256)}  # enough to fill the device
