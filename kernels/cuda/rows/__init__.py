"""The GPU engine for row formulas."""
