"""From a call to a running kernel: `prepare` decides, `bind` makes it callable, `call` caches."""
