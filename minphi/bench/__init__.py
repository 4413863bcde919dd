"""`minphi bench`: the same workloads, timed by the same method, for minphi and its peers."""
