"""Built-in kernels. Importing this package imports neither Numba nor CUDA."""
