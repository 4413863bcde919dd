"""PyTorch: its tensors, its autograd and its tracers."""
