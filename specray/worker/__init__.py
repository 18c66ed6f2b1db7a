"""Runs a model on one device, as the engine's plans say."""
