"""Opens a model with the parts that it can do without: its prediction block, and its encoder."""

import logging
from dataclasses import dataclass
from pathlib import Path

from attention_service.memory.footprint import ModelFootprint
from attention_service.models import check_model
from attention_service.models.image_grids import Scaling
from moesplit.errors import MoesplitError
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.prediction_block import with_prediction_block
from moesplit.weights.projector import GEMMA, OFF, Projector, open_projector

log = logging.getLogger(__name__)

_WORK_BYTES = 80  # at the encoder's peak, for each patch and each value of its width


@dataclass(slots=True)
class OpenModel:
    checkpoint: Checkpoint
    footprint: ModelFootprint
    projector: Projector | None = None
    image_problem: str = ""  # why there is none


def open_model(
    path: Path,
    wants_block: bool = True,
    mmproj: str | None = None,
    encoder_problem: str = "",
    image_tokens: int | None = None,
) -> OpenModel:
    """A part that is found unasked, and turns out damaged, is left out."""
    checkpoint = Checkpoint.open_supported(path)
    model = OpenModel(checkpoint, check_model(checkpoint))
    try:
        if wants_block and (with_block := with_prediction_block(checkpoint)):
            model = OpenModel(with_block, check_model(with_block))
    except MoesplitError as error:
        log.warning("the prediction block is left out: %s", error)
    try:
        return _with_encoder(model.checkpoint, mmproj, encoder_problem, image_tokens)
    except MoesplitError as error:
        if mmproj and mmproj != OFF:
            raise
        model.image_problem = str(error)
        return model


def _with_encoder(
    blind: Checkpoint, mmproj: str | None, problem: str, image_tokens: int | None
) -> OpenModel:
    projector = open_projector(blind, mmproj)
    if problem:
        raise MoesplitError(problem)
    checkpoint = blind.copy()
    checkpoint.image_layers = 1 + len(projector.deepstack)
    footprint = check_model(checkpoint)
    footprint.encoder_values = projector.values
    tokens = Scaling.of(projector, image_tokens).most_tokens
    footprint.encoder_work_bytes = tokens * projector.merge**2 * projector.width * _WORK_BYTES
    footprint.least_step = tokens * (projector.kind == GEMMA)
    return OpenModel(checkpoint, footprint, projector)
