"""The launch hook, and relaunching a refused kernel. Nothing here imports torch."""
