"""Differences between torch versions, found by feature, with one file for each topic."""
