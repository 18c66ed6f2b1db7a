"""The HTTP interface, in OpenAI's format."""
