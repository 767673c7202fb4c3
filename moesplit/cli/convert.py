"""`moesplit convert`."""

from pathlib import Path

from moesplit.config.tools import ConvertConfig
from moesplit.conversion.writer import convert
from moesplit.errors import MoesplitError
from moesplit.hub.names import HubName
from moesplit.hub.repository import Repository
from moesplit.hub.resolve import locate
from moesplit.hub.safetensors_download import download_checkpoint


def run(config: ConvertConfig) -> None:
    source = config.source
    target = Path(config.out).absolute()
    if target.suffix != ".gguf" or not target.parent.is_dir():
        raise MoesplitError(f"OUT must be a .gguf file in a folder that exists, not {config.out!r}")
    for path in (target.with_name(prefix + target.name) for prefix in ("", "mtp-", "mmproj-")):
        if path.exists():
            raise MoesplitError(f"{path} exists already; remove it, or choose another name")
    folder = locate(source)
    title = Path(source).resolve().name
    if isinstance(folder, HubName):
        if folder.quant:
            raise MoesplitError("SOURCE takes no quantisation; choose one with --type")
        title = folder.repository.partition("/")[2]
        folder = download_checkpoint(Repository.open(folder), config.type, target.parent, False)
    if not folder.is_dir():
        raise MoesplitError(f"{folder} is a file; give the folder of a safetensors checkpoint")
    print(*convert(folder, target, config.type, title), sep="\n")
