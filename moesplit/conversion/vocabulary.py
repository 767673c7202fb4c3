"""Copies a checkpoint's tokenizer and chat template into GGUF metadata."""

from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType

from moesplit.conversion.source import JsonFile, read_text
from moesplit.pre_tokenizers import SPLIT_PATTERNS


def _split_patterns(step: dict[str, Any]) -> tuple[str, ...]:
    match step:
        case {"type": "Sequence", "pretokenizers": steps}:
            return tuple(pattern for inner in steps for pattern in _split_patterns(inner))
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return SPLIT_PATTERNS["gpt-2"] if step.get("use_regex", True) else ()
        case {"type": "Digits", "individual_digits": True}:
            return (r"\p{N}",)
        case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}}:
            return (pattern,)
    return ("unknown",)


def _chat_template(folder: Path, settings: JsonFile) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    template = settings.values.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return template if isinstance(template, str) else None


def write_vocabulary(writer: GGUFWriter, folder: Path, config: JsonFile) -> None:
    spec = JsonFile.read(folder / "tokenizer.json")
    settings = JsonFile.read(folder / "tokenizer_config.json")
    try:
        _write(writer, spec, settings, config)
        if template := _chat_template(folder, settings):
            writer.add_chat_template(template)
    except (KeyError, TypeError, AttributeError) as error:
        raise spec.error(f"or its configuration is damaged: {error!r}") from None


def _write(writer: GGUFWriter, spec: JsonFile, settings: JsonFile, config: JsonFile) -> None:
    model, patterns = spec.get("model", dict), _split_patterns(spec.get("pre_tokenizer", dict, {}))
    pre = next((name for name, known in SPLIT_PATTERNS.items() if known == patterns), None)
    if model["type"] != "BPE" or pre is None:
        raise spec.error("describes a kind of tokenizer that is not supported")

    entries = {index: (text, TokenType.NORMAL) for text, index in model["vocab"].items()}
    for added in spec.get("added_tokens", list, []):
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        entries[added["id"]] = added["content"], kind
    size = config.size("vocab_size")
    if max(entries, default=size) >= size:
        raise spec.error(f"does not fit the {size} tokens that config.json gives")
    rows = [entries.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in model["merges"]])
    writer.add_add_bos_token(settings.get("add_bos_token", bool, False))

    ids = {text: index for index, (text, _) in entries.items()}
    for role, add in (("bos", writer.add_bos_token_id), ("eos", writer.add_eos_token_id)):
        token = settings.values.get(f"{role}_token")
        token = token["content"] if isinstance(token, dict) else token
        if isinstance(index := ids.get(token, config.values.get(f"{role}_token_id")), int):
            add(index)
