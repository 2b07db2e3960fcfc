"""NumPy arrays as data: .npy and .npz files, arrays kept on disk, and their feed."""
