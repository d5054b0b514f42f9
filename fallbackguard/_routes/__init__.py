"""The ways round a refused launch: the CPU, or a stand-in on the GPU."""
