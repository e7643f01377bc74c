"""What there is to compute, apart from how: one problem for each kind of kernel.

A problem is hashable and holds no weights, so equal problems share a compiled kernel, a tuning
result and a check. Each has a NumPy reference that defines it for every back end.
"""
