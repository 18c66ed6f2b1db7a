"""What a chat template can take, found by rendering small conversations."""

import copy
import json
from typing import Any, NamedTuple, get_args

from specray.api.options import ReasoningEffort
from specray.api.templating.jinja import JinjaTemplate, Message

EFFORTS: tuple[str, ...] = get_args(ReasoningEffort)  # from the least to the most


class Traits(NamedTuple):
    """A template takes something if it neither raises nor leaves it out.

    With the defaults, a conversation needs no rewriting.
    """

    takes_system: bool = True
    takes_second_system: bool = True
    takes_late_system: bool = True
    takes_repeated_user: bool = True
    takes_repeated_assistant: bool = True
    takes_empty_assistant: bool = True
    takes_assistant_first: bool = True
    takes_call_first: bool = True
    takes_no_user: bool = True

    takes_calls: bool = True
    takes_parallel_calls: bool = True
    takes_text_with_calls: bool = True
    takes_text_and_reasoning_with_calls: bool = True
    takes_results: bool = True
    takes_result_without_call: bool = True
    takes_user_after_result: bool = True
    reads_result_ids: bool = True  # if not, only its place says which call a result answers
    writes_text_after_results: bool = False
    wants_arguments_as_text: bool = False
    wants_reasoning_as_part: bool = False

    takes_tool_without_description: bool = True
    takes_tool_without_parameters: bool = True
    takes_number_as_enum_default: bool = True

    efforts: tuple[str, ...] = EFFORTS
    default_system: str = ""  # what the template writes when there is no system message


def _say(role: str, word: str) -> Message:
    return {"role": role, "content": f"probe-{word}"}


_SYSTEM, _SYSTEM_2 = _say("system", "rule"), _say("system", "law")
_USER, _USER_2 = _say("user", "question"), _say("user", "query")
_ASSISTANT, _ASSISTANT_2 = _say("assistant", "answer"), _say("assistant", "reply")
_THOUGHT = "probe-thought"
_IDS = "probe0001", "probe0002"  # nine letters and digits, as Mistral's templates demand
_CITIES = "probe-oslo", "probe-lima"
_RESULT = _say("tool", "rain") | {"tool_call_id": _IDS[0]}
_RESULT_2 = _say("tool", "sun") | {"tool_call_id": _IDS[1]}
_TOOL_NAME = "probe_weather"


def _list_tools(without: str = "", **city: Any) -> list[dict[str, Any]]:
    schema = {"type": "string", "description": "A city.", **city}
    parameters = {"type": "object", "properties": {"city": schema}, "required": ["city"]}
    function = {"name": _TOOL_NAME, "description": "The weather.", "parameters": parameters}
    function.pop(without, None)
    return [{"type": "function", "function": function}]


def _call(num_calls: int, as_text: bool) -> Message:
    calls = []
    for call_id, city in zip(_IDS[:num_calls], _CITIES, strict=False):
        arguments = json.dumps({"city": city}) if as_text else {"city": city}
        function = {"name": _TOOL_NAME, "arguments": arguments}
        calls.append({"id": call_id, "type": "function", "function": function})
    return {"role": "assistant", "content": "", "tool_calls": calls}


class Probe:
    """Many templates act otherwise once they have tools, so a probe is with tools or without."""

    def __init__(self, template: JinjaTemplate, with_tools: bool) -> None:
        self._template = template
        self._tools = _list_tools() if with_tools else None

    def lists_tools(self) -> bool:
        return _TOOL_NAME in self._render(_USER) + self._render(_SYSTEM, _USER)

    def works(self) -> bool:
        """One that needs a variable from the request does not, and can tell us nothing."""
        return bool(self._render(_USER) or self._render(_SYSTEM, _USER))

    def find_traits(self) -> Traits:
        if not self.works():
            return Traits()
        return Traits(**self._probe_turns(), **self._probe_calls(), **self._probe_variables())

    def _probe_turns(self) -> dict[str, Any]:
        takes, empty = self._takes, _ASSISTANT | {"content": ""}
        return {
            "takes_system": takes(_SYSTEM, _USER),
            "takes_second_system": takes(_SYSTEM, _SYSTEM_2, _USER),
            "takes_late_system": takes(_SYSTEM, _USER, _ASSISTANT, _SYSTEM_2, _USER_2),
            "takes_repeated_user": takes(_USER, _USER_2),
            "takes_repeated_assistant": takes(_USER, _ASSISTANT, _ASSISTANT_2, _USER_2),
            "takes_empty_assistant": takes(_USER, empty, _USER_2),
            "takes_assistant_first": takes(_ASSISTANT, _USER),
            "takes_no_user": takes(_SYSTEM),
            "default_system": self._find_default_system(),
        }

    def _probe_calls(self) -> dict[str, Any]:
        takes, render = self._takes, self._render
        from_object = self._render_call(as_text=False)
        as_text = _CITIES[0] not in from_object or repr({"city": _CITIES[0]}) in from_object
        written = self._render_call(as_text)
        if _CITIES[0] not in written or "'tool_calls'" in written:  # as Python prints a message
            return {"takes_calls": False, "takes_results": self._knows_results()}

        call, calls = _call(1, as_text), _call(2, as_text)
        with_text, with_reasoning = call | _ASSISTANT, call | {"reasoning_content": _THOUGHT}
        with_part = call | {"content": [{"type": "thinking", "thinking": _THOUGHT}]}
        after_result = render(_USER, with_text, _RESULT).partition(_RESULT["content"])[2]
        swapped = _RESULT | {"tool_call_id": _IDS[1]}, _RESULT_2 | {"tool_call_id": _IDS[0]}
        in_order = render(_USER, calls, _RESULT, _RESULT_2)
        return {
            "takes_call_first": _CITIES[0] in render(call, _RESULT, _ASSISTANT, _USER),
            "takes_parallel_calls": all(city in in_order for city in _CITIES),
            "takes_text_with_calls": takes(_USER, with_text, _RESULT),
            "takes_text_and_reasoning_with_calls": bool(
                render(_USER, with_reasoning | _ASSISTANT, _RESULT)
            ),
            "takes_results": takes(_USER, call, _RESULT),
            "takes_result_without_call": takes(_USER, _ASSISTANT, _RESULT, _ASSISTANT_2, _USER_2),
            "takes_user_after_result": takes(_USER, call, _RESULT, _USER_2),
            "reads_result_ids": in_order != render(_USER, calls, *swapped),
            "writes_text_after_results": _ASSISTANT["content"] in after_result,
            "wants_arguments_as_text": as_text,
            "wants_reasoning_as_part": _THOUGHT not in render(_USER, with_reasoning, _RESULT)
            and _THOUGHT in render(_USER, with_part, _RESULT)
            and "'thinking'" not in render(_USER, with_part, _RESULT),  # the list, as Python's text
        }

    def _probe_variables(self) -> dict[str, Any]:
        def takes(**variables: Any) -> bool:
            return bool(self._render(_USER, **variables))

        numbered = _list_tools(type="integer", enum=[1, 2], default=1)
        return {
            "takes_tool_without_description": takes(tools=_list_tools(without="description")),
            "takes_tool_without_parameters": takes(tools=_list_tools(without="parameters")),
            "takes_number_as_enum_default": takes(tools=numbered),
            "efforts": tuple(each for each in EFFORTS if takes(reasoning_effort=each)),
        }

    def _render_call(self, as_text: bool) -> str:
        call = _call(1, as_text)
        return self._render(_USER, call, _RESULT) or self._render(_USER, call)

    def _knows_results(self) -> bool:
        """A template that writes any role it is given knows `tool` no better than another."""
        stranger = self._render(_USER, _ASSISTANT, _RESULT | {"role": "stranger"})
        text = self._render(_USER, _ASSISTANT, _RESULT)
        return _RESULT["content"] in text and text != stranger.replace("stranger", "tool")

    def _find_default_system(self) -> str:
        before, found, after = self._render(_SYSTEM, _USER).partition(_SYSTEM["content"])
        text = self._render(_USER)
        if found and text.startswith(before) and text.endswith(after):
            return text[len(before) : len(text) - len(after)]
        return ""

    def _takes(self, *messages: Message) -> bool:
        text = self._render(*messages)
        return all(message["content"] in text for message in messages)

    def _render(self, *messages: Message, **variables: Any) -> str:
        """Empty if the template raises."""
        given = copy.deepcopy({"messages": messages, "tools": self._tools, **variables})
        try:
            return self._template.render(**given)
        except Exception:
            return ""
