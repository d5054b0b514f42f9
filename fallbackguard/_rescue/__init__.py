"""The pipeline: attempt, blame, choose a route, record."""
