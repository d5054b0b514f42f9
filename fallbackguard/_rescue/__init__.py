"""Who handles a failure, and by which route: the pipeline, blame and the ladder."""
