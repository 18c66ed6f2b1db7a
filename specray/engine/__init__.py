"""Requests, their blocks, the scheduler and the step loop. It holds no tensors."""
