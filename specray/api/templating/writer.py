"""A conversation as the text of a prompt."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from specray.api.options import Options
from specray.api.reasoning_formats import HARMONY, find_reasoning_format
from specray.api.templating.calls import fit_calls
from specray.api.templating.jinja import JinjaTemplate, Message
from specray.api.templating.settings import choose_formats
from specray.api.templating.tools import ToolSpec, add_tools_to_system, fit_tool
from specray.api.templating.traits import EFFORTS, Probe, Traits
from specray.api.templating.turns import fit_turns
from specray.api.tool_formats.hermes import Hermes
from specray.errors import InvalidRequestError
from specray.resolved import ChatSettings

_HARMONY_EFFORTS = "low", "medium", "high"  # its template takes any word, but its models do not


class PromptWriter:
    """`tool_format` is None only if the template handles tools in a format that we do not know."""

    def __init__(
        self,
        source: str | Mapping[str, str],
        special_tokens: Mapping[str, Any],
        settings: ChatSettings,
    ) -> None:
        """Some models ship several templates by name, of which `tool_use` is for tools."""
        named = {"default": source} if isinstance(source, str) else source
        default = named.get("default") or named.get("tool_use") or next(iter(named.values()))
        self._plain = JinjaTemplate(default, special_tokens)
        self._with_tools = JinjaTemplate(named.get("tool_use", default), special_tokens)
        plain, with_tools = Probe(self._plain, False), Probe(self._with_tools, True)
        self._plain_traits, self._tools_traits = plain.find_traits(), with_tools.find_traits()
        self.lists_tools = with_tools.lists_tools() or not (plain.works() or with_tools.works())

        sources = self._plain.source + self._with_tools.source
        self._is_harmony = find_reasoning_format(sources) is HARMONY
        self.tool_format, self.reasoning_format = choose_formats(sources, settings)
        if not (self.tool_format or self.lists_tools or self._plain_traits.takes_calls):
            self.tool_format = Hermes()

    def write(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSpec],
        variables: Mapping[str, Any],
        options: Options,
    ) -> str:
        """All text comes from the first three, so that a caller can hide what it must in them."""
        tool_format = self.tool_format or Hermes()  # as a forced call is
        template, traits = self._plain, self._plain_traits
        if tools and self.lists_tools:
            template, traits = self._with_tools, self._tools_traits
            variables = {**variables, "tools": [fit_tool(tool, traits) for tool in tools]}
        elif tools and options.tool_choice != "none":
            messages = add_tools_to_system(messages, tools, traits, tool_format)

        end = ""
        if options.continue_final_message:
            # The mark shows where to cut, and keeps a template from trimming the text before it.
            end = secrets.token_hex(8)
            messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + end}]
        messages = fit_turns(fit_calls(messages, traits, tool_format), traits)
        variables = {
            **self._describe_effort(options, traits),
            **variables,
            "add_generation_prompt": options.add_generation_prompt and not end,
        }
        try:
            text = template.render(messages, **variables)
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequestError(
                f"the chat template refused the messages: {error}", param="messages"
            ) from None
        if end not in text:
            raise InvalidRequestError(
                "continue_final_message: the chat template leaves out the last message",
                param="continue_final_message",
            )
        return text[: text.index(end)] if end else text

    def _describe_effort(self, options: Options, traits: Traits) -> dict[str, Any]:
        """The template gets the nearest effort that it knows, and its switch by both names."""
        if not (effort := options.reasoning_effort):
            return {}
        known = _HARMONY_EFFORTS if self._is_harmony else traits.efforts
        nearest = min(
            (each for each in reversed(known) if each != "none" or effort == "none"),
            key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)),
            default=effort,
        )
        reasons = options.asks_for_reasoning
        return {"reasoning_effort": nearest, "enable_thinking": reasons, "thinking": reasons}
