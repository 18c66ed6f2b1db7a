"""Finds a model's files: in a folder, or on the Hugging Face hub. No code is fetched."""

from contextlib import nullcontext
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from specray.errors import ConfigError
from specray.models.specs.heads import HeadSpec
from specray.models.specs.model import Source

_METADATA = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
HEAD_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt", "pytorch_model.bin")


def fetch_metadata(name: str, revision: str | None = None, download_dir: str | None = None) -> Path:
    """The folder with the model's config and tokenizer."""
    with disable_progress_bars():
        return _fetch(name, revision, _METADATA)


def fetch_weights(source: Source, quiet: bool = False) -> Path:
    """A pickle is fetched only for a head that has nothing else."""
    with disable_progress_bars() if quiet else nullcontext():
        folder = _fetch(source.name, source.revision, _WEIGHTS)
        for name in HEAD_FILES if isinstance(source, HeadSpec) else ():
            if not any(folder.glob("*.safetensors")):
                _fetch(source.name, source.revision, [name])
    return folder


def revision_of(name: str, folder: Path) -> str | None:
    """The hub's cache names a snapshot after its commit."""
    return None if _is_path(name) else folder.name


def absolute(name: str) -> str:
    """A name that means the same in a process with another working directory or home."""
    return str(Path(name).expanduser().absolute()) if _is_path(name) else name


def _is_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or Path(name).exists()


def _fetch(name: str, revision: str | None, patterns: list[str]) -> Path:
    if _is_path(name):
        if not Path(name).is_dir():
            raise ConfigError(f"{name} is not a folder; give a model's folder or its hub name")
        return Path(name)
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
        )
    except Exception as error:  # the hub's own, its HTTP client's, and the disk's
        cause = next((line for line in str(error).splitlines() if line.strip()), repr(error))
        raise ConfigError(
            f"{name!r} is no folder here, and the Hugging Face hub did not deliver it "
            f"(check the name, and set HF_TOKEN for a gated model): {cause}"
        ) from None
