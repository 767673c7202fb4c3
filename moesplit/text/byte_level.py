"""Byte-level BPE writes printable bytes as themselves, and the rest as U+0100 onwards."""

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
_CHARACTERS = {byte: chr(byte) for byte in _PRINTABLE}
_CHARACTERS |= {byte: chr(256 + index) for index, byte in enumerate(_OTHERS)}
_BYTES = {character: bytes([byte]) for byte, character in _CHARACTERS.items()}


def token_text(data: bytes) -> str:
    return "".join([_CHARACTERS[byte] for byte in data])


def token_bytes(text: str) -> bytes:
    return b"".join([_BYTES.get(character) or character.encode() for character in text])
