"""The formula IR: its nodes, tracing Python into them, and deriving their gradients."""
