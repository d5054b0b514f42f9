"""The rescue loop, and what it works with. `rescue.py` is the way in."""
