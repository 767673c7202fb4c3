"""All that the attention service asks of a model, as far as its headers show."""

from attention_service.models import check_model
from attention_service.sampling.settings import Sampling
from attention_service.text.tokenizer import Tokenizer
from moesplit.config.groups import SamplingConfig
from moesplit.weights.checkpoint import Checkpoint


def check_servable(checkpoint: Checkpoint) -> None:
    """Raises the MoesplitError that a start would."""
    check_model(checkpoint)
    Tokenizer(checkpoint)
    Sampling.defaults(checkpoint, SamplingConfig())
