"""Files that lie beside a model and complete it."""

import logging
from pathlib import Path

from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.gguf_names import companion_among, tag_of

log = logging.getLogger(__name__)

NGRAM_TABLE = "per_layer_token_embd.weight"


def find_companion(model: Path, kind: str) -> Path | None:
    """Publishers give each quantisation a folder, and keep what those share beside the folders."""
    folders = [model.parent, *([model.parent.parent] if tag_of(model.parent.name) else [])]
    for folder in folders:
        paths = [*folder.glob("*"), *folder.glob(f"{kind}/*"), *folder.glob(f"{kind.upper()}/*")]
        if names := companion_among(map(str, paths), str(model), kind):
            return Path(names[0])
    return find_companion(model.parent / model.readlink(), kind) if model.is_symlink() else None


def lacks_ngram_table(checkpoint: Checkpoint) -> bool:
    layers = checkpoint.metadata.get(f"{checkpoint.architecture}.ple.layers")
    return bool(layers) and NGRAM_TABLE not in checkpoint.tensors


def adopt_ngram_table(checkpoint: Checkpoint) -> None:
    if not lacks_ngram_table(checkpoint):
        return
    path = find_companion(checkpoint.path, "ple")
    if path is None:
        raise checkpoint.error("lacks its n-gram table; put the model's ple-*.gguf file beside it")
    table = Checkpoint(path)
    table.tensor(NGRAM_TABLE, None, None)
    for key, value in table.metadata.items():
        is_telling = ".ple." in key or key.endswith(".embedding_length")
        if is_telling and checkpoint.metadata.get(key, value) != value:
            raise table.error(
                f"belongs to another model than {checkpoint.path.name}: {key} differs"
            )
    log.info("taking the n-gram table from %s", path)
    names = [name for name in table.tensors if name.startswith("per_layer_token_embd.")]
    checkpoint.adopt(table, {name: name for name in names})
