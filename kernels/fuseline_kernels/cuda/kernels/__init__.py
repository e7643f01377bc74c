"""The Triton source. Any parameter may arrive as a constant; the upper-case ones always do."""
