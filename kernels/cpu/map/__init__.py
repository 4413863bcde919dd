"""Elementwise loops, and their sums."""
