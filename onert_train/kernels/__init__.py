"""Private. Functions from arrays to arrays; they know no graph and no file.

Kernels write into arrays that the caller provides. Shape letters: N images of H x W x C, filters
of KH x KW, O output channels, T time steps, U units; a product is (M, K) times (K, N).
"""
