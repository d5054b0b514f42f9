"""Running a call on the CPU in place of the GPU. `round_trip.py` is the way in."""
