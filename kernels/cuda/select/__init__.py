"""The selection engine on the GPU."""
