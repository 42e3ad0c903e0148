"""`fa-sample`: images from a run, a checkpoint or an export."""
