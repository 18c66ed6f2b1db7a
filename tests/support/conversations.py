"""Messages and tools, for the tests of chat templates."""

import json

from specray.api.options import Options
from specray.api.template import ChatTemplate
from specray.resolved import ChatSettings

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Forecasts.", "parameters": CITY},
}


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, *calls, **more):
    return {"role": "assistant", "content": content, "tool_calls": list(calls), **more}


def call(call_id, name="weather", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


class Prompter:
    def __init__(self, tokenizer, source, **parsers):
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer, ChatSettings(source, **parsers))

    def ids(self, *messages, **options):
        return self.template.encode(messages, Options(**options))[0]

    def text(self, *messages, **options):
        return self.tokenizer.decode(self.ids(*messages, **options))
