"""Built-in devices: their memory, copies and streams. No kernels."""
