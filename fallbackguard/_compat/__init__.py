"""Differences between torch versions, found by feature, a file a topic."""
