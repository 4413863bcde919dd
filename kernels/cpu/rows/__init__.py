"""The CPU engine for row formulas."""
