"""The paths by which a user's spec may name kthvalue's CPU kernels."""

from minphi.kernels.cpu.select.launch import indexed_grad, quickselect
from minphi.kernels.select.kernel import KthvalueKernel

kthvalue, kthvalue_grad = KthvalueKernel(quickselect.bind), indexed_grad
