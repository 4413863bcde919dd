"""Selection along rows: kthvalue, and its gradient."""
