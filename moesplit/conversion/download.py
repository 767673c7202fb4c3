"""Fetches a safetensors checkpoint from Hugging Face."""

import logging
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from moesplit.conversion.families import family_of
from moesplit.conversion.source import JsonFile
from moesplit.errors import MoesplitError

log = logging.getLogger(__name__)


def download(name: str) -> Path:
    try:
        # The configuration comes first, so that an unsupported model costs no gigabytes.
        family_of(JsonFile.read(Path(huggingface_hub.hf_hub_download(name, "config.json"))))
        log.info("downloading %s", name)
        patterns = ["*.json", "*.jinja", "model*.safetensors"]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except errors.GatedRepoError:
        cause = "it is gated; accept its terms on Hugging Face, and run `hf auth login`"
    except errors.RepositoryNotFoundError:
        cause = "there is no such file, folder or public repository"
    except errors.RemoteEntryNotFoundError:
        cause = "it has no config.json; if it holds GGUF files, download one and name that"
    except MoesplitError:
        raise
    except Exception as error:  # the hub's client raises those of several HTTP libraries
        cause = " ".join(str(error).split())[:300]
    raise MoesplitError(f"cannot download {name}: {cause}")
