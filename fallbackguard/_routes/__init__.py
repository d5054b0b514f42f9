"""The ways round a refused launch. `route.py` says what a route is."""
