"""Decides who drafts and how much is verified. It runs beside the engine, and holds no tensors."""
