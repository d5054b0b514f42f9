"""The device's side: its error flag, its generators, and copies that need no kernel."""
