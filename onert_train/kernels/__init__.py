"""Compute kernels: functions from arrays to arrays, which know nothing of graphs or files.

Each kernel is defined in NumPy. Those listed in `backend.Backend` also have a faster C version in
`native/`, which is tested against the NumPy one. Kernels write into arrays that the caller
provides, and `dx` is the gradient of the loss with respect to `x`.

Shape letters: N images of H x W x C, filters of KH x KW, outputs of OH x OW with O channels,
T time steps, F features and U units. A matrix product is (M, K) times (K, N).
"""
