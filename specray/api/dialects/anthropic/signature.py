"""A thinking block's signature. Clients send back only thinking that has one, and never read it.

It proves nothing here. Where the request asks not to see the thinking, it carries that instead, so
that the model has it again in the next turn.
"""

import base64

_PREFIX = "specray."


def write_signature(hidden_thinking: str) -> str:
    return _PREFIX + base64.b64encode(hidden_thinking.encode()).decode()


def read_signature(signature: str) -> str:
    """The thinking that it carries. Another server's signature has none that can be read."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
