"""What llama-server's and vLLM's clients ask about the server itself."""

from typing_extensions import TypedDict

from gateway.conversation import Json
from gateway.upstream.balancer import Balancer
from moesplit.release import RELEASE

_THEIR_NAMES = {"repetition_penalty": "repeat_penalty", "penalty_last_n": "repeat_last_n"}


class GenerationSettings(TypedDict):
    n_ctx: int
    params: Json


class Props(TypedDict):
    default_generation_settings: GenerationSettings
    model_alias: str
    model_path: str  # its name, since clients show this
    modalities: dict[str, bool]
    chat_template: str
    bos_token: str
    eos_token: str
    build_info: str


class Version(TypedDict):
    version: str


async def props(balancer: Balancer) -> Props:
    session = await balancer.session()
    info = session.info
    params = {
        _THEIR_NAMES.get(field.name, field.name): round(value, 6)
        for field, value in info.default_sampling.ListFields()
        if isinstance(value, int | float)
    }
    return {
        "default_generation_settings": {"n_ctx": info.context_tokens, "params": params},
        "model_alias": info.name,
        "model_path": info.name,
        "modalities": {"vision": info.takes_images, "audio": False},
        "chat_template": session.template.source,
        "bos_token": info.bos_token,
        "eos_token": info.eos_token,
        "build_info": f"moesplit {RELEASE}",
    }


async def version(balancer: Balancer) -> Version:
    return {"version": RELEASE}
