"""From metadata to a running kernel: `prepare` decides, and `bind` makes it callable."""
