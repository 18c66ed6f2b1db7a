"""Reads the text of an answer as it arrives: its stop strings, reasoning, content and calls."""
