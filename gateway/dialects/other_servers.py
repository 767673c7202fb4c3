"""The fields of llama-server's and vLLM's requests that moesplit spells otherwise, or lacks."""

import json
from typing import Any

from gateway.conversation import Json

_REPEAT_LAST_N = 64  # llama-server's default
_NEVER = -100  # the lowest bias
# Each with the values that leave the answer alone.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["typical_p", "typ_p", "tfs_z", "length_penalty"], (1,)),
    **dict.fromkeys(["mirostat", "mirostat_mode", "xtc_probability", "dynatemp_range"], (0,)),
    **dict.fromkeys(["top_a", "smoothing_factor", "no_repeat_ngram_size", "n_probs"], (0,)),
    **dict.fromkeys(["top_n_sigma", "t_max_predict_ms"], (0, -1)),
    **dict.fromkeys(["adaptive_target", "reasoning_budget", "thinking_budget_tokens"], (-1,)),
    **dict.fromkeys(["grammar_lazy", "post_sampling_probs", "return_tokens"], (False,)),
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output"], (False,)),
    **dict.fromkeys(["return_token_ids", "return_tokens_as_token_ids"], (False,)),
    **dict.fromkeys(["skip_special_tokens", "include_reasoning", "parse_tool_calls"], (True,)),
    **dict.fromkeys(["guided_whitespace_pattern", "mm_processor_kwargs"], ("", {})),
    **dict.fromkeys(["lora", "image_data", "grammar_triggers", "response_fields"], ([],)),
    **dict.fromkeys(["allowed_token_ids", "logits_processors", "documents"], ([],)),
    **dict.fromkeys(["logprob_token_ids", "banned_tokens", "banned_strings"], ([],)),
    **dict.fromkeys(["truncate_prompt_tokens", "prompt_embeds", "chat_template"], ()),
    **dict.fromkeys(["thinking_token_budget", "repetition_detection", "structural_tag"], ()),
    "n_indent": (0,),
    "min_keep": (0, 1),
    "reasoning_format": ("auto", "deepseek"),
}
_USUAL_ORDER = (
    *("penalties", "dry", "top_n_sigma", "top_k", "tfs_z", "typ_p", "typical_p"),
    *("top_p", "min_p", "xtc", "infill", "temperature"),
)
_USUAL_LETTERS = "edskfypmxit"
# Each one's letter, and the values that it has when `samplers` leaves it out.
_WITHOUT: dict[str, tuple[str, Json]] = {
    "penalties": ("e", {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}),
    "dry": ("d", {"dry_multiplier": 0}),
    "top_k": ("k", {"top_k": 0}),
    "top_p": ("p", {"top_p": 1}),
    "min_p": ("m", {"min_p": 0}),
}
_RANDOM_SEEDS = (-1, "-1", 2**32 - 1)
# Which only some routes take.
OF_SOME_ROUTES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["json_schema", "guided_regex", "guided_choice"], ()),
    "grammar": ("",),
    "response_format": ({"type": "text"},),
    "n": (1,),
}
_NAMES = {
    "repeat_penalty": "repetition_penalty",
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "guided_json": "json_schema",
    "guided_grammar": "grammar",
}
_STRUCTURED = {
    "json": "json_schema",
    "regex": "guided_regex",
    "choice": "guided_choice",
    "grammar": "grammar",
}
_IDLE_STRUCTURED = ("disable_fallback", "disable_any_whitespace", "_backend", "_backend_was_auto")


def _check_samplers(samplers: Any) -> None:
    """Clients send llama-server's own order back to it, which asks for nothing."""
    usual = _USUAL_LETTERS if isinstance(samplers, str) else _USUAL_ORDER
    rest = iter(usual)
    if not (isinstance(samplers, str | list) and all(each in rest for each in samplers)):
        raise ValueError("samplers cannot be put in another order; leave it out")


def _left_out(samplers: str | list[str]) -> Json:
    off: Json = {}
    for name, (letter, values) in _WITHOUT.items():
        if samplers and (letter if isinstance(samplers, str) else name) not in samplers:
            off |= values
    return off


def _unpacked(outputs: Any) -> Json:
    """vLLM's `structured_outputs`."""
    if not isinstance(outputs, dict):
        raise ValueError("structured_outputs must be an object")
    fields: Json = {}
    for key, value in outputs.items():
        if key in _STRUCTURED and value is not None:
            fields[_STRUCTURED[key]] = value
        elif key == "json_object" and value:
            fields["json_schema"] = {"type": "object"}
        elif value and key not in _IDLE_STRUCTURED:
            raise ValueError(f"structured_outputs.{key:.80} is not supported; leave it out")
    return fields


def _bias_from_pairs(pairs: list[Any]) -> Json:
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("logit_bias must be an object, or a list of [id, bias]")
    return {str(token): _NEVER if bias is False else bias for token, bias in pairs}


def in_our_words(body: Any) -> Any:
    """Where a request has both spellings, ours counts."""
    if not isinstance(body, dict):
        return body
    given = {name: value for name, value in body.items() if value is not None}
    _check_samplers(given.get("samplers", []))
    renamed = {ours: given[theirs] for theirs, ours in _NAMES.items() if theirs in given}
    if "repeat_penalty" in given:
        renamed["repeat_last_n"] = _REPEAT_LAST_N
    fields = renamed | _unpacked(given.get("structured_outputs", {})) | given
    fields |= _left_out(given.get("samplers", []))
    if fields.get("seed") in _RANDOM_SEEDS:
        del fields["seed"]
    if isinstance(fields.get("logit_bias"), dict):
        fields["logit_bias"] = list(map(list, fields["logit_bias"].items()))
    if isinstance(fields.get("logit_bias"), list):
        fields["logit_bias"] = _bias_from_pairs(fields["logit_bias"])
    if isinstance(fields.get("json_schema"), str):
        try:
            fields["json_schema"] = json.loads(fields["json_schema"])
        except (ValueError, RecursionError):
            raise ValueError("the schema is a string, but not one of JSON") from None
    return fields
