"""The loop that generates: it admits sequences, runs a step for them all, and samples."""
