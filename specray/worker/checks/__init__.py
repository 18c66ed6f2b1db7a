"""Checks of a worker's kernels, graphs and collectives, and what takes over if one fails."""
