"""What the service says of its model."""

import hashlib
from collections.abc import Sequence

from gguf import LlamaFileType

from attention_service.engine.generation import GenerationSettings
from attention_service.text.infill import infill_tokens
from moesplit.release import RELEASE
from moesplit.v1 import inference_pb2 as pb
from moesplit.v1.experts_pb2 import ExpertLayer
from moesplit.weights.checkpoint import Checkpoint


def model_info(
    checkpoint: Checkpoint,
    settings: GenerationSettings,
    kv_tokens: int,
    layers: Sequence[ExpertLayer],
    alias: str | None,
) -> pb.GetModelInfoResponse:
    tokenizer = settings.tokenizer

    def spelled(token: int | None) -> str:
        return "" if token is None else tokenizer.decode([token])

    return pb.GetModelInfoResponse(
        name=alias or checkpoint.get("general.name", str, "") or checkpoint.path.stem,
        architecture=checkpoint.architecture,
        context_tokens=settings.context_tokens,
        vocabulary_size=len(tokenizer),
        chat_template=checkpoint.get("tokenizer.chat_template", str, ""),
        control_tokens=[
            pb.Token(id=token, spelling=text.encode(), control=True)
            for text, token in tokenizer.control_ids.items()
        ],
        bos_token=spelled(tokenizer.bos_id),
        eos_token=spelled(tokenizer.eos_id),
        default_sampling=settings.sampling.to_proto(),
        kv_tokens=kv_tokens,
        release=RELEASE,
        model_id=hashlib.sha256(b"".join(layer.router_hash for layer in layers)).hexdigest()[:8],
        takes_images=not settings.vision.problem,
        image_problem=settings.vision.problem,
        infill=infill_tokens(checkpoint, tokenizer),
    )


def file_type(checkpoint: Checkpoint, layers: Sequence[ExpertLayer]) -> str:
    """As the file names it, or else the type of its experts."""
    number = checkpoint.metadata.get("general.file_type")
    name = next((kind.name for kind in LlamaFileType if kind.value == number), layers[0].up.type)
    return name.removeprefix("MOSTLY_").removeprefix("ALL_")
