"""The paths by which a user's spec may name kthvalue's GPU kernels."""

from minphi.core.backend import Backend
from minphi.core.kernel import Launch
from minphi.kernels.cuda.select import schedule
from minphi.kernels.cuda.select.launch import block, indexed_grad, shared
from minphi.kernels.select.jobs import Job
from minphi.kernels.select.kernel import KthvalueKernel


def _bind(job: Job, backend: Backend) -> Launch:
    """Such a spec has one kernel for rows of any length."""
    is_shared = schedule.should_share(job.rows.length, job.rows.total, backend.device_model())
    return (shared if is_shared else block).bind(job, backend)


kthvalue, kthvalue_grad = KthvalueKernel(_bind, should_copy=schedule.should_copy), indexed_grad
