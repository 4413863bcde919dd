"""What the CPU and GPU kernels share."""
