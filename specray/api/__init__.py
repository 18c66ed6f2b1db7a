"""Between clients and the engine: requests become jobs of token ids, and outputs become text."""
