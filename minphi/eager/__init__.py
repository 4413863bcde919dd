"""The Tensor, and calls that run at once."""
