"""How text is split before byte-pair merging, by the value of `tokenizer.ggml.pre`."""

import re
from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers

from moesplit.weights.metadata import Metadata

# After a word, text can be cut and its parts encoded apart. The first of these finds the most.
_AFTER_WORD = r"(?=[ \n\u3001\u3002\uff0c])"  # with Chinese and Japanese commas and stops
WORD_ENDS = (rf"[^\W\d_]{_AFTER_WORD}", r"[^\W\d_](?=[ \n])", r"[A-Za-z](?=[ \n])")


@dataclass(frozen=True, slots=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each subdivides the pieces that the one before it left
    # GGUF does not record these two.
    nfc: bool = False
    whole_pieces: bool = False  # a piece that is a token is taken without merging
    word_end: str = WORD_ENDS[0]  # the patterns always split after it
    adds_bos: bool = False  # unless the file says

    def splitter(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*splits, to_bytes])


def _characters(code_points: str) -> str:
    """The inside of a character class, from hexadecimal values and ranges."""
    return "".join(re.sub(r"\w+", r"\\x{\g<0>}", code_points).split())


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_THREE_DIGITS = r"\p{N}{1,3}"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+"
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}|{signs}[\r\n]*|{_SPACES}"


def _cased_words(
    only: str, after_signs: str, ending: str = f"{_CONTRACTION}?", digits: str = _THREE_DIGITS
) -> str:
    """Also splits where lower case turns to upper."""
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    return (
        f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
        f"|{digits}|{_SIGNS}[{after_signs}]*|{_SPACES}"
    )


_CASED_LETTERS = _characters("""
    41-5A 61-7A
    B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386 388-38A 38C
    38E-3A1 3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA 1CBD-1CBF
    1D00-1D2B 1D6B-1D77 1D79-1D9A 1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 1F59 1F5B
    1F5D 1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4 1FC6-1FCC 1FD0-1FD3 1FD6-1FDB 1FE0-1FEC
    1FF2-1FF4 1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 2126 2128 212A-212D 212F-2134
    2139 213C-213F 2145-2149 214E 2183 2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3 A640-A66D
    A680-A69B A722-A76F A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A FF41-FF5A
    10400-1044F 104B0-104D3 104D8-104FB 10C80-10CB2 10CC0-10CF2 118A0-118DF 1E900-1E943
""")
_GPT4O = PreTokenizer((_cased_words("", r"\r\n/"),))

PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((_GPT2,)),
    "olmo": PreTokenizer((_GPT2,), nfc=True),
    "refact": PreTokenizer((r"\p{N}", _GPT2)),
    "qwen2": PreTokenizer((_words(r"\p{N}"),), nfc=True),
    "qwen35": PreTokenizer((_words(r"\p{N}", r"\p{L}\p{M}"),), nfc=True),
    "glm4": PreTokenizer((_words(_THREE_DIGITS),), whole_pieces=True),
    "gpt-4o": _GPT4O,
    "minimax-m2": _GPT4O,
    "pixtral": PreTokenizer(
        (_cased_words("", r"\r\n/", "", r"\p{N}"),), whole_pieces=True, adds_bos=True
    ),
    "kimi-k2": PreTokenizer((r"[\p{Han}]+|" + _cased_words(r"&&[^\p{Han}]", r"\r\n"),)),
    "deepseek-v3": PreTokenizer(
        (
            _THREE_DIGITS,
            f"[{_characters('4E00-9FA5 3040-30FF')}]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            r"| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        )
    ),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?[{_CASED_LETTERS}]+",
            rf"\s?[!-/:-~{_characters('FF01-FF0F FF1A-FF5E 2018-201F 3000-3002')}]+",
            r"\s+$",
            f"[{_characters('800-9FA5 AC00-D7FF')}]+",
            r"\p{N}+",
        ),
        word_end=rf"[A-Za-z\u0410-\u044f\u4e00-\u9fa5]{_AFTER_WORD}",  # others keep their spaces
    ),
}

# Gemma 4's files have these as user-defined tokens, which is how llama.cpp is made to print them.
GEMMA_MARKUP = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)

_ALIASES = {"glm5": "glm4", "joyai-llm": "deepseek-v3", "tekken": "pixtral"}
# For files from before the key existed, where the architecture leaves no doubt.
_BY_ARCHITECTURE = {"qwen2moe": "qwen2", "olmoe": "olmo"}


def pre_tokenizer_of(file: Metadata) -> PreTokenizer | None:
    """None for SentencePiece and Gemma 4, which merge the characters of the whole text."""
    kind = file.get("tokenizer.ggml.model", str)
    if kind in ("llama", "gemma4"):
        return None
    if usual := _BY_ARCHITECTURE.get(file.architecture, ""):
        file.assume("tokenizer.ggml.pre", usual)
    pre = file.get("tokenizer.ggml.pre", str, usual)
    pre = _ALIASES.get(pre, pre)
    if kind != "gpt2" or pre not in PRE_TOKENIZERS:
        raise file.error(
            f"has the unsupported tokenizer {kind!r:.40} with the pre-tokenizer {pre!r:.40}; "
            "use a file with 'llama' or 'gemma4', or with 'gpt2' and one of "
            f"{', '.join(PRE_TOKENIZERS)}"
        )
    return PRE_TOKENIZERS[pre]
