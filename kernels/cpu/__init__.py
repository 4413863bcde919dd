"""CPU kernels. A `*_code` module holds Numba code, and is imported only to compile."""
