"""Reverse-mode gradients, from the spec's `backward` entries alone."""
