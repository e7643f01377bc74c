"""A problem describes what a kernel must compute, but not how. Each kind of kernel has one class.

A problem is hashable and holds no weights, so equal problems share a compiled kernel, a tuning
result and a check. Each has a NumPy reference that defines it for every back end.

Throughout the kernels, a "product" is a matrix multiplication of M `rows` of activations, each of
length `depth` (K), by weights of `width` (N) columns. A "slot" is the index of an input or output.
"""
