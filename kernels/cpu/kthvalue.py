"""The paths by which a user's spec may name kthvalue's CPU kernels."""

from minphi.kernels.cpu.select.launch import indexed_grad as kthvalue_grad
from minphi.kernels.cpu.select.launch import quickselect as kthvalue

__all__ = ["kthvalue", "kthvalue_grad"]
