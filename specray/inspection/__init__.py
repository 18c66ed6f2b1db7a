"""`specray inspect`: what a model's configs say about serving it."""
