"""Dask: a call as a graph of calls on blocks."""
