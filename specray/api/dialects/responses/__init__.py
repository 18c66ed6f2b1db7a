"""The HTTP interface in the format of OpenAI's Responses API."""
