"""Turns an op spec into Python. A leaf: it imports nothing else from minphi."""
