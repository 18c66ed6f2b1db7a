"""Finds a model's files: in a folder, or on the Hugging Face hub. No code is fetched."""

import glob
import json
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path, PurePath

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from specray.errors import ConfigError
from specray.models.specs.heads import HeadSpec
from specray.models.specs.model import Source

HEAD_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt", "pytorch_model.bin")
VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tekken.json",
    "tiktoken.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
)
_INDEX = "model.safetensors.index.json"
_METADATA = ("*.json", "*.jinja", "merges.txt", *VOCABULARY_FILES)


def pin(name: str, revision: str | None = None, download_dir: str | None = None) -> Source:
    """A source that means the same files at any time, in any working directory and on any node."""
    if _is_path(name):
        if revision:
            raise ConfigError(f"revision needs a hub name, but {name} is a folder; leave it out")
        name = _absolute(name)
    download_dir = download_dir and _absolute(download_dir)
    folder = fetch_metadata(name, revision, download_dir)
    return Source(name, revision_of(name, folder), download_dir=download_dir)


def fetch_metadata(name: str, revision: str | None = None, download_dir: str | None = None) -> Path:
    """The folder with the model's config and tokenizer."""
    with disable_progress_bars():
        return _fetch(Source(name, revision, download_dir=download_dir), _METADATA)


def folder_of(source: Source) -> Path:
    return fetch_metadata(source.name, source.revision, source.download_dir)


def fetch_weights(source: Source, quiet: bool = False) -> Path:
    """The shards that the index names. A pickle is fetched only for a head with nothing else."""
    shards = sorted(set(read_index(folder_of(source)).values()))
    with disable_progress_bars() if quiet else nullcontext():
        if shards:
            return _fetch(source, list(map(glob.escape, shards)), in_subfolders=True)
        folder = _fetch(source, ["model*.safetensors"])
        for name in HEAD_FILES if isinstance(source, HeadSpec) else ():
            if not any(folder.glob("*.safetensors")):
                _fetch(source, [name])
    return folder


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor, by its stored name. Empty for a checkpoint without an index."""
    index = folder / _INDEX
    try:
        files = dict(json.loads(index.read_bytes())["weight_map"]) if index.exists() else {}
        paths = list(map(PurePath, set(files.values())))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"cannot read the weight_map of {index}: {error!r}") from None
    # By name and not by resolving, since the files in the hub's cache are links out of the folder.
    if outside := [path for path in paths if path.is_absolute() or ".." in path.parts]:
        raise ConfigError(f"{index} names {min(outside)}, which is outside its folder")
    return files


def list_tensors(source: Source) -> list[str]:
    """Their names in the header of a hub model's one file. Empty if the hub does not give that."""
    if source.revision:
        read_header = HfApi().parse_safetensors_file_metadata
        with suppress(Exception):  # the hub's own, and its HTTP client's
            header = read_header(source.name, "model.safetensors", revision=source.revision)
            return list(header.tensors)
    return []


def revision_of(name: str, folder: Path) -> str | None:
    """The hub's cache names a snapshot after its commit."""
    return None if _is_path(name) else folder.name


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _is_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or Path(name).exists()


def _fetch(source: Source, patterns: Sequence[str], in_subfolders: bool = False) -> Path:
    name, revision = source.name, source.revision
    if not revision and _is_path(name):  # another node may have a folder that is named like a repo
        if not Path(name).is_dir():
            raise ConfigError(f"{name} is not a folder; give a model's folder or its hub name")
        return Path(name)
    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                cache_dir=source.download_dir,
                allow_patterns=list(patterns),
                ignore_patterns=None if in_subfolders else ["*/*"],
            )
        )
    except Exception as error:  # the hub's own, its HTTP client's, and the disk's
        cause = next((line for line in str(error).splitlines() if line.strip()), repr(error))
        wanted = f"its revision {revision!r}" if revision else "it"
        raise ConfigError(
            f"{name!r} is no folder here, and the Hugging Face hub did not deliver {wanted} "
            f"(check the name, and set HF_TOKEN for a gated model): {cause}"
        ) from None
