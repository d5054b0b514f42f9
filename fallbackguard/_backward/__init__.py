"""Guarding the backward pass. `engine.py` is the way in."""
