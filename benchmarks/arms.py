"""Arms for `specray.bench` that need starting, or run in this process."""

import asyncio
import contextlib
import subprocess
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.generation import BaseStreamer

from cluster.local import free_ports
from specray.advise.local import LocalPair
from specray.bench.arm import Arm, Chat, Counts, Event
from specray.bench.remote import HttpArm, describe, split_fields
from specray.config import DEFAULT_DRAFT_MODEL, DEFAULT_MODEL
from specray.worker.resources import usable_cores

_START_S = 120


@contextlib.contextmanager
def llama_cpp(name: str, program: Path, flags: Sequence[object]) -> Iterator[Arm]:
    (port,), threads = free_ports(1), usable_cores()
    common = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "-t",
        threads,
        "-tb",
        threads,
        "--cache-ram",
        0,
    ]
    command = list(map(str, [program, *common, *flags]))
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            url = f"http://127.0.0.1:{port}"
            for _ in range(_START_S):
                with contextlib.suppress(httpx.TransportError):
                    if server.poll() is not None or httpx.get(f"{url}/health").is_success:
                        break
                time.sleep(1)
            yield HttpArm(name, url, {"cache_prompt": False})
        finally:
            server.terminate()


class InProcess(Arm):
    """`specray.LLM`, for one request at a time."""

    name = "specray.LLM"

    async def open(self) -> None:
        self._llm = LocalPair(lookup_store_tokens=0, kv_cache_tokens=2048)

    async def stream(self, chat: Chat, settings: Mapping[str, Any]) -> AsyncIterator[Event]:
        sampling, speculation, options = split_fields(dict(settings))
        for piece in self._llm.stream(chat, sampling, speculation, **options):
            yield describe(piece)

    async def close(self) -> None:
        del self._llm


class Transformers(Arm):
    """Greedy `generate`, assisted or not."""

    def __init__(self, name: str, dtype: torch.dtype, assisted: bool) -> None:
        self.name = name
        self._dtype = dtype
        self._assisted = assisted

    async def open(self) -> None:
        def load(name: str) -> Any:
            return AutoModelForCausalLM.from_pretrained(name, dtype=self._dtype)

        self._tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
        self._model = load(DEFAULT_MODEL)
        self._assistant = load(DEFAULT_DRAFT_MODEL) if self._assisted else None

    async def stream(self, chat: Chat, settings: Mapping[str, Any]) -> AsyncIterator[Event]:
        loop, sizes = asyncio.get_running_loop(), asyncio.Queue()

        class Counter(BaseStreamer):
            def put(self, tokens: torch.Tensor) -> None:
                loop.call_soon_threadsafe(sizes.put_nowait, tokens.numel())

            def end(self) -> None:
                """The task's end says so, after an error too."""

        inputs = self._tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        options = {"max_new_tokens": settings["max_tokens"], "assistant_model": self._assistant}
        task = asyncio.create_task(
            asyncio.to_thread(self._model.generate, **inputs, **options, streamer=Counter())
        )
        task.add_done_callback(lambda _: sizes.put_nowait(0))
        prompt_tokens, tokens, steps = await sizes.get(), 0, 0
        while size := await sizes.get():
            tokens, steps = tokens + size, steps + 1
            yield Event(True, Counts(tokens, prompt_tokens, 0, steps))
        await task

    async def close(self) -> None:
        self._model = self._assistant = None
