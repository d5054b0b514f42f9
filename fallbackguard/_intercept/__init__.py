"""How a call reaches the rescue loop. `patches.py` lists every patch."""
