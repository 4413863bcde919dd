"""Tools for testing kernels and code that calls them."""

from minphi.testing.check import check_op
from minphi.testing.mock_backend import MockBackend

__all__ = ["MockBackend", "check_op"]
