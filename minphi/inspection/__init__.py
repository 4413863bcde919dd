"""What would run, and what did."""
