"""Ray processes: the cluster, their placement, calls to them, and their recovery."""
