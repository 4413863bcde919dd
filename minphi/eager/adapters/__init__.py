"""One adapter for each library whose own arrays an op returns. Each is imported on first use."""
