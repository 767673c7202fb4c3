"""Fetches a safetensors checkpoint from Hugging Face: its settings, and the files in its index."""

import logging
from pathlib import Path

import gguf

from moesplit.conversion.families import family_of
from moesplit.conversion.settings import JsonFile
from moesplit.conversion.shards import INDEX, indexed_files
from moesplit.conversion.writer import convert_headers, start_writer
from moesplit.errors import MoesplitError
from moesplit.hub.remote_headers import open_servable, remote_headers
from moesplit.hub.repository import DownloadRequirements, NoRanges, Repository

log = logging.getLogger(__name__)

_SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tiktoken.model",
    "chat_template.jinja",
    "preprocessor_config.json",
)


def has_checkpoint(repository: Repository) -> bool:
    files = repository.sizes
    return "config.json" in files and (INDEX in files or "model.safetensors" in files)


def _growth(config: JsonFile, type_name: str) -> float:
    """About how the converted file's size compares with the checkpoint's."""
    method = config.get("quantization_config", dict, {}).get("quant_method")
    if method == "mxfp4":  # the experts stay as they are
        return 1.0
    dtype = config.values.get("dtype") or config.values.get("torch_dtype")
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    return size / values / (1 if method else 4 if dtype == "float32" else 2)


def _check_headers(repository: Repository, shards: list[str], settings: Path, kind: str) -> None:
    """Refuses what would be refused after the download, or after the conversion."""
    try:
        with remote_headers(repository, shards) as first:
            folder = first.parent
            for name in ("config.json", INDEX, *_SMALL_FILES):
                if name in repository.sizes:
                    (folder / name).symlink_to((settings / name).absolute())
            convert_headers(folder, folder / "model.gguf", kind)
            open_servable(folder / "model.gguf")
    except NoRanges as error:
        log.warning("cannot check the model before downloading it: %s", error)


def download_checkpoint(
    repository: Repository, type_name: str, output: Path, holds_experts: bool
) -> Path:
    """Returns its folder. `output` is the folder that the converted file will go to."""
    if not has_checkpoint(repository):
        raise MoesplitError(f"{repository.name} holds no safetensors checkpoint to convert")
    # The configuration comes first, so that an unsupported model costs no gigabytes.
    config = JsonFile.read(repository.fetch("config.json"))
    family = family_of(config)
    shards = ["model.safetensors"]
    if INDEX in repository.sizes:
        shards = indexed_files(JsonFile.read(repository.fetch(INDEX)))
    converted = int(repository.size(shards) * _growth(family.config, type_name))
    small = [file for file in _SMALL_FILES if file in repository.sizes]
    advice = (
        "Name a repository of this model's GGUF files as NAME:QUANT instead, "
        f"such as ORGANISATION/{repository.name.repository.partition('/')[2]}-GGUF:Q4_K_M"
    )
    repository.check_room(
        small + shards, DownloadRequirements(converted * holds_experts, output, converted), advice
    )
    for file in small:
        repository.fetch(file)
    start_writer(family, config.path.parent)  # which refuses what it can before the weights come
    _check_headers(repository, shards, config.path.parent, type_name)
    repository.fetch_all(shards)
    return config.path.parent
