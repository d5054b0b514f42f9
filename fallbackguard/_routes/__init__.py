"""The ways round a refused launch: the CPU, a stand-in on the GPU, or a relaunch."""
