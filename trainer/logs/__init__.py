"""What a run records: metrics, samples, trackers, traces and the report."""
