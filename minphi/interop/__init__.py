"""Other libraries' arrays. Each library's module is imported when its first array appears."""
