"""The `minphi` command."""
