"""The HTTP interface, in the format of Anthropic's Messages."""
