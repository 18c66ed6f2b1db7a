"""Loads a tokenizer from whichever files its publisher chose. The folder's code is never run."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig, TokenizersBackend
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.integrations.mistral.tokenizer import MistralConverter
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from specray.errors import ConfigError
from specray.models.config import read_json
from specray.models.hub import VOCABULARY_FILES

_ADVICE = "--tokenizer takes another folder or hub name"

# A tiktoken file holds no rule for splitting text into words. Kimi's is in its code.
_KIMI_CODE = "tokenization_kimi.TikTokenTokenizer"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_WORDS = (
    r"\p{Han}+"
    f"|{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in VOCABULARY_FILES)


def load_tokenizer(folder: Path) -> Any:
    """One of transformers' tokenizers, which neither truncates nor pads."""
    if not has_tokenizer(folder):  # transformers would make up an empty one
        raise ConfigError(f"{folder} has no tokenizer.json; {_ADVICE}")
    try:
        tokenizer = _load(folder)
    except Exception as error:  # transformers and tokenizers raise many kinds
        if (folder / "tokenizer.json").exists():
            raise ConfigError(f"cannot read the tokenizer in {folder}: {error}") from None
        raise ConfigError(
            f"{folder} has no tokenizer.json, and its other files cannot be converted "
            f"({_ADVICE}): {error}"
        ) from None
    if tokenizer.is_fast:  # fine-tuning often saves the settings of its batches
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    tokenizer.chat_template = tokenizer.chat_template or read_template(folder) or None
    return tokenizer


def read_template(folder: Path) -> str | dict[str, str]:
    """The chat template's source, if there is one, or several by name. It needs no tokenizer."""
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8", errors="replace")
    for name in ("tokenizer_config.json", "chat_template.json"):  # the second is a processor's
        if template := read_optional(folder / name).get("chat_template"):
            if isinstance(template, list):
                return {each["name"]: each["template"] for each in template}
            return template if isinstance(template, dict) else str(template)
    return ""


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _load(folder: Path) -> Any:
    settings = read_optional(folder / "tokenizer_config.json")
    code = str(settings.get("auto_map") or "")
    class_name = settings.get("tokenizer_class") or ""
    needs_code = "Tokenizer" in code and not tokenizer_class_from_name(class_name)
    if (folder / "tokenizer.json").exists():
        if needs_code:
            return TokenizersBackend.from_pretrained(folder)
    elif (folder / "tekken.json").exists():
        return _convert_tekken(folder)
    elif (folder / "tiktoken.model").exists():
        if _KIMI_CODE not in code:
            raise ConfigError("tiktoken.model does not say how text is split into words")
        return _convert_kimi(folder, settings["added_tokens_decoder"])
    elif needs_code:
        raise ConfigError(f"{class_name} is code of the model's own, which is never run")
    elif (folder / "tokenizer.model").exists():
        return _convert_sentencepiece(folder, settings.get("add_bos_token", True))
    # Left to itself, transformers fails on some configs of types that it does not know.
    is_known = read_optional(folder / "config.json").get("model_type") in CONFIG_MAPPING
    config = None if is_known else PreTrainedConfig()
    return AutoTokenizer.from_pretrained(
        folder, config=config, trust_remote_code=False, mistral_format=False
    )


def _convert_sentencepiece(folder: Path, add_bos: bool) -> Any:
    """LlamaTokenizer would order the merges by id and not by score, and so split spaces wrongly."""
    from sentencepiece import SentencePieceProcessor  # few models need it

    path = str(folder / "tokenizer.model")
    SentencePieceProcessor(path)  # if it is none, transformers would guess that it is Llama 3's
    return TokenizersBackend.from_pretrained(folder, vocab_file=path, add_bos_token=add_bos)


def _convert_tekken(folder: Path) -> Any:
    """Mistral's own tokenizer starts every text with BOS, which the file does not say."""
    return _Converted.from_pretrained(
        folder,
        tokenizer_object=MistralConverter(str(folder / "tekken.json")).converted(),
        bos_token="<s>",
        eos_token="</s>",
        add_bos_token=True,
        fix_mistral_regex=False,  # the file has the right one
    )


def _convert_kimi(folder: Path, added: dict[str, dict[str, Any]]) -> Any:
    backend = _RanksConverter(str(folder / "tiktoken.model"), _KIMI_WORDS).converted()
    for token_id in range(backend.get_vocab_size(), max(map(int, added)) + 1):
        token = added.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>"})
        special = token.get("special", True)
        backend.add_tokens([AddedToken(token["content"], special=special, normalized=False)])
    return _Converted.from_pretrained(folder, tokenizer_object=backend)


class _Converted(TokenizersBackend):  # type: ignore[misc]
    """Takes its vocabulary as `tokenizer_object`, and only its settings from the folder."""

    @classmethod
    def convert_to_native_format(cls, **settings: Any) -> dict[str, Any]:
        return settings


class _RanksConverter(TikTokenConverter):  # type: ignore[misc]
    @staticmethod
    def load_tiktoken_bpe(path: str) -> dict[bytes, int]:
        """tiktoken's own reader keeps a copy by path, and would not notice a changed file."""
        rows = (line.split() for line in Path(path).read_bytes().splitlines() if line)
        return {base64.b64decode(token): int(rank) for token, rank in rows}
