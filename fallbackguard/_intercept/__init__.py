"""How a call reaches the pipeline. `wiring.py` puts these parts together."""
