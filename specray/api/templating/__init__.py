"""Fits a conversation to what a chat template can take, and renders it."""
