"""Loops, rows and strips: how a call's strides are walked. Plain Python."""
