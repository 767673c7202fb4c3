"""Copies a checkpoint's tokenizer, chat template and sampling advice into GGUF metadata."""

from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType

from moesplit.conversion.settings import JsonFile
from moesplit.conversion.tokenizer_files import Vocabulary, read_vocabulary
from moesplit.errors import MoesplitError
from moesplit.text.text_files import read_template


def _chat_template(folder: Path, settings: JsonFile) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_template(folder / "chat_template.jinja")
    template = settings.values.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return template if isinstance(template, str) else None


def write_vocabulary(writer: GGUFWriter, folder: Path, config: JsonFile, usual_pre: str) -> None:
    settings = JsonFile.read(folder / "tokenizer_config.json")
    try:
        vocabulary = read_vocabulary(folder, settings, usual_pre)
        if max(vocabulary.entries, default=0) >= (size := config.size("vocab_size")):
            raise MoesplitError(f"{folder} has more than the {size} tokens that config.json gives")
        _write_tokens(writer, vocabulary, size)
        _write_roles(writer, vocabulary, settings, config)
        if template := _chat_template(folder, settings):
            writer.add_chat_template(template)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise settings.error(f"is damaged: {error!r}") from None


def _write_tokens(writer: GGUFWriter, vocabulary: Vocabulary, size: int) -> None:
    rows = [vocabulary.entries.get(i, (f"[PAD{i}]", TokenType.UNUSED)) for i in range(size)]
    writer.add_tokenizer_model(vocabulary.model)
    if vocabulary.model != "gemma4":
        writer.add_tokenizer_pre(vocabulary.pre)
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([kind for _, kind in rows])
    if vocabulary.model != "llama":
        writer.add_token_merges([" ".join(merge) for merge in vocabulary.merges])
    if vocabulary.model == "gpt2":
        return
    # SentencePiece goes by scores: the earlier a token's first merge, the higher.
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(vocabulary.merges)))}
    writer.add_token_scores([-float(ranks.get(text, len(vocabulary.merges))) for text, _ in rows])
    writer.add_add_space_prefix(vocabulary.adds_space)


def _write_roles(
    writer: GGUFWriter, vocabulary: Vocabulary, settings: JsonFile, config: JsonFile
) -> None:
    ids = {text: index for index, (text, _) in vocabulary.entries.items()}

    def known(values: object) -> list[int]:
        listed = values if isinstance(values, list) else [values]
        return [index for index in listed if type(index) is int and index in vocabulary.entries]

    def named(role: str) -> list[int]:
        token = settings.values.get(f"{role}_token")
        token = token["content"] if isinstance(token, dict) else token
        return known(ids.get(token or "")) + known(config.values.get(f"{role}_token_id"))

    starts = vocabulary.leading_ids + named("bos")
    ends = named("eos")
    if starts:
        writer.add_bos_token_id(starts[0])
    adds_bos = settings.get("add_bos_token", bool, bool(vocabulary.leading_ids))
    writer.add_add_bos_token(adds_bos or vocabulary.model == "gemma4")
    if (generation := config.path.with_name("generation_config.json")).exists():
        advice = JsonFile.read(generation).values
        ends += known(advice.get("eos_token_id"))
        _add_sampling(writer, advice)
    adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, index in zip(adders, dict.fromkeys(ends), strict=False):
        add(index)


def _add_sampling(writer: GGUFWriter, advice: dict[str, Any]) -> None:
    """The settings that the model's makers recommend."""
    top_k = advice.get("top_k")
    if type(top_k) is int and 0 <= top_k < 1 << 31:
        writer.add_sampling_top_k(top_k)
    for name, add in (
        ("temperature", writer.add_sampling_temp),
        ("top_p", writer.add_sampling_top_p),
        ("min_p", writer.add_sampling_min_p),
        ("repetition_penalty", writer.add_sampling_penalty_repeat),
    ):
        value = advice.get(name)
        if isinstance(value, int | float) and 0 <= value <= 100:
            add(float(value))
