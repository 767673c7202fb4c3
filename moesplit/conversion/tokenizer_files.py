"""Reads a checkpoint's tokenizer, and finds the kind that GGUF would call it."""

import base64
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import tokenizers
from gguf import TokenType

from moesplit.conversion.settings import JsonFile
from moesplit.errors import MoesplitError
from moesplit.text.byte_level import token_text
from moesplit.text.pre_tokenizers import GEMMA_MARKUP, PRE_TOKENIZERS
from moesplit.text.text_files import read_text

# Any two known pre-tokenizers that differ split this differently.
_PROBE = (
    "It's 1234567 o'Clock, THEY'RE  camelCased:  12.5%/\n/x (été)\r\n\n\t#tag 漢字abcかな "
    "한글 हिन्दी привет ٣٤ 🙂!! _a $9\N{FULLWIDTH COMMA}end  "
)
# Some checkpoints do not mark their role tokens as special, though users' text must not give them.
_LOOKS_LIKE_CONTROL = re.compile("<[|\N{FULLWIDTH VERTICAL LINE}].+[|\N{FULLWIDTH VERTICAL LINE}]>")


@dataclass(frozen=True, slots=True)
class Vocabulary:
    entries: dict[int, tuple[str, TokenType]]
    merges: list[tuple[str, str]]
    model: str  # "gpt2", "llama" or "gemma4"
    pre: str = "default"  # of the first
    adds_space: bool = False
    leading_ids: list[int] = field(default_factory=list)  # what is put before every text


def read_vocabulary(folder: Path, settings: JsonFile, usual_pre: str) -> Vocabulary:
    if not (folder / "tokenizer.json").exists() and (folder / "tiktoken.model").exists():
        return _from_ranks(folder / "tiktoken.model", settings)
    path = folder / "tokenizer.json"
    if not path.exists():
        raise MoesplitError(
            f"{folder} has no tokenizer.json; save_pretrained in transformers writes one"
        )
    text = read_text(path)
    try:
        loaded = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises no narrower type
        raise MoesplitError(f"{path} is damaged: {error}") from None
    loaded.no_padding()
    loaded.no_truncation()
    model = json.loads(loaded.to_str())["model"]
    unsupported = MoesplitError(f"{path} describes a kind of tokenizer that is not supported")
    if model["type"] != "BPE":
        raise unsupported
    entries = {index: (token, TokenType.NORMAL) for token, index in model["vocab"].items()}
    for index, added in loaded.get_added_tokens_decoder().items():
        entries[index] = _added(added.content, added.special)
    merges = [(left, right) for left, right in model["merges"]]
    leading_ids = loaded.encode("").ids
    if not model["byte_fallback"]:
        pre = _name_pre_tokenizer(loaded, usual_pre)
        if pre is None:
            raise unsupported
        return Vocabulary(entries, merges, "gpt2", pre, leading_ids=leading_ids)
    for index, (token, _) in entries.items():
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            entries[index] = token, TokenType.BYTE
        elif token == model["unk_token"]:
            entries[index] = token, TokenType.UNKNOWN
    adds_space = "".join(loaded.encode("a", add_special_tokens=False).tokens) not in ("a", "<0x61>")
    if usual_pre != "gemma4" or adds_space:
        return Vocabulary(entries, merges, "llama", adds_space=adds_space, leading_ids=leading_ids)
    markup = {i: text for i, (text, _) in entries.items() if text in GEMMA_MARKUP}
    entries |= {index: (text, TokenType.USER_DEFINED) for index, text in markup.items()}
    return Vocabulary(entries, merges, "gemma4", leading_ids=leading_ids)


def _added(text: str, special: bool) -> tuple[str, TokenType]:
    is_control = special or _LOOKS_LIKE_CONTROL.fullmatch(text)
    return text, TokenType.CONTROL if is_control else TokenType.USER_DEFINED


def _name_pre_tokenizer(loaded: tokenizers.Tokenizer, usual: str) -> str | None:
    """Goes by what it does, since checkpoints spell the same patterns in many ways."""
    normalize = loaded.normalizer.normalize_str if loaded.normalizer else str
    if loaded.pre_tokenizer is None or normalize(_PROBE) != _PROBE:
        return None
    nfc = len(normalize("e\N{COMBINING ACUTE ACCENT}")) == 1
    pieces = loaded.pre_tokenizer.pre_tokenize_str(_PROBE)
    for name in sorted(PRE_TOKENIZERS, key=lambda n: (PRE_TOKENIZERS[n].nfc != nfc, n != usual)):
        if PRE_TOKENIZERS[name].splitter().pre_tokenize_str(_PROBE) == pieces:
            return name
    if usual not in PRE_TOKENIZERS:
        return None
    # A vocabulary that never joins digits, say, gives the same ids however they are split.
    ids = loaded.encode(_PROBE).ids
    loaded.pre_tokenizer = PRE_TOKENIZERS[usual].splitter()
    return usual if loaded.encode(_PROBE).ids == ids else None


def _from_ranks(path: Path, settings: JsonFile) -> Vocabulary:
    """tiktoken's form, which Moonshot's models use. It joins the neighbours of the lowest rank."""
    try:
        lines = [line.split() for line in read_text(path).splitlines() if line.strip()]
        ranks = {token_text(base64.b64decode(token)): int(rank) for token, rank in lines}
    except ValueError as error:
        raise MoesplitError(f"{path} is damaged: {error}") from None
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    entries = {rank: (token, TokenType.NORMAL) for token, rank in ranks.items()}
    for index, added in settings.get("added_tokens_decoder", dict, {}).items():
        entries[int(index)] = _added(added["content"], added["special"])
    return Vocabulary(entries, merges, "gpt2", "kimi-k2")
