"""Models that reply what a test tells them to, in the real engine and behind the real routes."""

from pathlib import Path

from tokenizers import Tokenizer

from specray.api.parsing.parser import ChatParser
from specray.api.parsing.stops import StopFinder
from tests.support.in_process import InProcessServer
from tests.support.scripted import scripted_llm
from tests.support.tiny import EOS, TEMPLATE, save_model


def save_chat_model(folder, template=TEMPLATE, special_tokens=()):
    """A tiny model whose tokens are bytes, with room for a long conversation."""
    save_model(folder, vocab_size=288, max_position_embeddings=8192)
    Path(folder, "chat_template.jinja").write_text(template)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special_tokens))
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


class Replies:
    """The model prefers the next of `queue` for each request. A grammar can still overrule it.

    `prompts` has each request's prompt as text.
    """

    def __init__(self):
        self.queue, self.prompts, self._running = [], [], []

    def build(self, model, **settings):
        llm = scripted_llm(model, self._script, **settings)
        add, tokenizer = llm._engine.add, llm._tokenizer
        self._others = dict.fromkeys(range(tokenizer.size), -100.0) | {EOS: -90.0}

        def add_with_reply(job):
            self.prompts.append(tokenizer.decode(job.prompt_ids))
            reply = tokenizer.encode(self.queue.pop(0), add_special_tokens=False)
            self._running.insert(0, (job.prompt_ids, reply))
            add(job)

        llm._engine.add = add_with_reply
        return llm

    def _script(self, context):
        for prompt, reply in self._running:
            if context[: len(prompt)] == prompt:
                rest = reply[len(context) - len(prompt) :]
                return self._others | {rest[0] if rest else EOS: 0.0}
        return self._others


class ScriptedServer(InProcessServer):
    def __init__(self, model, **settings):
        self.replies = Replies()
        super().__init__(self.replies.build, model=model, **settings)

    def will_say(self, *replies):
        self.replies.queue[:] = replies


def parse(chat_format, pieces, is_cut=False, stops=()):
    """The reasoning, the content, and the calls as pairs of name and JSON text."""
    parser = ChatParser(chat_format, StopFinder(stops))
    for piece in pieces:
        parser.feed(piece)
    parser.end(is_cut)
    deltas, calls = parser.parts.take()
    for call in calls:
        assert "".join(each.text for each in deltas if each.call_id == call.id) == call.arguments
    texts = ("".join(d.text for d in deltas if d.kind == kind) for kind in ("reasoning", "text"))
    return *texts, [(call.name, call.arguments) for call in calls]
