"""The GPU's methods that serve only kthvalue, which Numba compiles."""
