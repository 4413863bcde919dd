"""A function as a list of steps, with every kernel and buffer chosen before anything runs."""
