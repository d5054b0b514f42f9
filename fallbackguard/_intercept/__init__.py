"""How a call reaches the pipeline. `patches.py` puts these parts together."""
