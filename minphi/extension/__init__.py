"""What users add: kernels, ops from a spec, and ops from a formula."""
