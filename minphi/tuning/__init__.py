"""Choosing among a key's kernels: by name, or by timing them."""
