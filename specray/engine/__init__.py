"""Decides what runs in each step. It holds no tensors, and reaches the models through plans."""
