"""Keys, tensor metadata, op definitions and the registries. Nothing here computes."""
