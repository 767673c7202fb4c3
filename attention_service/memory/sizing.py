"""How large a step, the KV cache and the context can be in the memory that there is."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import partial

from attention_service.batch import Limits
from attention_service.memory.footprint import ModelFootprint
from attention_service.scheduling.costs import GPU_SPEED, Costs
from attention_service.scheduling.snapshots import STATES_PER_SEQUENCE
from moesplit._kernels import PAGE_TOKENS
from moesplit.config.groups import CacheConfig
from moesplit.errors import MoesplitError
from moesplit.host import memory_budget, system
from moesplit.sizes import show_size
from moesplit.weights.checkpoint import Checkpoint
from moesplit.weights.expert_layers import ExpertLayer

_PROCESS_BYTES = 512 << 20  # libraries and the tokenizer
_GRAPH_BYTES = 1 << 30  # on a GPU: graphs, their pool, kernels and cuBLAS
_MOST_CONTEXTS, _MOST_TOKENS = 64, 1 << 22  # that a cache holds unless told otherwise
_LEAST_CONTEXT = 256
_LEAST_STATES, _MOST_STATES = 2 * STATES_PER_SEQUENCE, 256  # unless told otherwise


def expert_bytes(checkpoint: Checkpoint) -> int:
    each = sum(ExpertLayer.find(checkpoint, layer).expert_bytes for layer in checkpoint.moe_layers)
    return each * checkpoint.size("expert_count")


def host_bytes(weight_bytes: int, local_expert_bytes: int) -> int:
    """What this service can have of the host. Nodes beside it may not have loaded yet."""
    limit = system.memory_limit()
    beside = max(memory_budget.usual_budget() - local_expert_bytes, weight_bytes + limit // 8)
    return min(system.memory_available(), beside)


def costs_of(checkpoint: Checkpoint, footprint: ModelFootprint, on_gpu: bool) -> Costs:
    sparsity = checkpoint.top_k / checkpoint.size("expert_count")
    routed = expert_bytes(checkpoint) * sparsity
    others = footprint.weight_bytes / (GPU_SPEED if on_gpu else 1)
    return Costs(sparsity, routed / (routed + others))


@dataclass(frozen=True, slots=True)
class DeviceMemory:
    """A device's memory, and what a model needs of it."""

    device_bytes: int
    weight_bytes: int
    footprint: ModelFootprint
    is_shared: bool  # with other programs, as a host's memory is
    state_memory: int | None = None  # the flag
    expert_bytes: int = 0  # of the experts on the device, with their buffers
    expert_token_bytes: int = 0  # what those add for each token of a step
    streamed_tokens: int | None = None  # the size of a step, where streaming has decided it

    @property
    def activation_bytes(self) -> int:
        return self.footprint.activation_bytes + self.expert_token_bytes

    def step_tokens(self, wanted: int) -> int:
        """Fewer if their activations would take over a quarter of what the weights leave."""
        fitting = (self.device_bytes - self.weight_bytes) // 4 // self.activation_bytes
        tokens = self.streamed_tokens or min(wanted, max(512, fitting // 512 * 512))
        return max(tokens, self.footprint.least_step)

    def fixed_bytes(self, step_tokens: int) -> int:
        # A GPU's allocator also rounds every tensor up.
        base = _PROCESS_BYTES if self.is_shared else _GRAPH_BYTES + self.weight_bytes // 32
        working = base + step_tokens * self.activation_bytes
        if self.expert_token_bytes:  # the experts would fill whatever a lower guess left
            return self.weight_bytes + working
        return self.weight_bytes + min(working, self.device_bytes // 3)

    def states(self, step_tokens: int) -> int:
        """By default they get a quarter of what is spare, or an eighth beside experts."""
        each = self.footprint.state_bytes
        if not each:
            return 0
        if self.state_memory is None:
            parts = 8 if self.expert_token_bytes else 4
            fitting = (self.device_bytes - self.fixed_bytes(step_tokens)) // parts // each
            return min(max(fitting, _LEAST_STATES), _MOST_STATES)
        least = STATES_PER_SEQUENCE * each
        if self.state_memory < least:
            raise MoesplitError(
                f"--state-memory {show_size(self.state_memory)} is less than the "
                f"{show_size(least)} that one request needs, for {STATES_PER_SEQUENCE} states"
            )
        return min(self.state_memory // each, 4096)  # every eviction looks at them all

    def held_bytes(self, step_tokens: int) -> int:
        """All but the KV cache."""
        stored = Limits(0, states=self.states(step_tokens)).stored_states
        state_bytes = stored * self.footprint.state_bytes
        return self.fixed_bytes(step_tokens) + state_bytes + self.expert_bytes

    def kv_tokens(self, step_tokens: int, kv_type: str) -> int:
        spare = max(0, self.device_bytes - self.held_bytes(step_tokens))
        size_of = partial(self.footprint.cache_bytes, step_tokens=step_tokens, kv_type=kv_type)
        return bisect_right(range(1, 1 << 40), spare, key=size_of) * PAGE_TOKENS


def _default_kv_tokens(
    memory: DeviceMemory, config: CacheConfig, step_tokens: int, trained_context: int
) -> int:
    fitting = memory.kv_tokens(step_tokens, config.kv_type)
    needed = config.context or min(trained_context, _LEAST_CONTEXT)
    if fitting < needed:
        helps = {
            "a lower --device-experts": memory.expert_bytes,
            "a lower --context": config.context and fitting,
            "--kv-type q8": memory.kv_tokens(step_tokens, "q8") >= needed,
            "a lower --state-memory": memory.footprint.state_bytes,
            "--device cpu": not memory.is_shared,
        }
        remedies = " or ".join(remedy for remedy in helps if helps[remedy]) or "more memory"
        experts = f", {show_size(memory.expert_bytes)} for experts" if memory.expert_bytes else ""
        raise MoesplitError(
            f"the {show_size(memory.device_bytes)} available hold {show_size(memory.weight_bytes)} "
            f"of weights{experts} and a KV cache of {fitting} tokens, not {needed}; "
            f"try {remedies}, or insist with --kv-tokens"
        )
    context = config.context or trained_context
    # The prefix cache fills whatever it is given, so it leaves half of a host to others.
    share = fitting // 2 if memory.is_shared else fitting
    usual = min(share, _MOST_CONTEXTS * context, _MOST_TOKENS)
    return max(usual, min(context, fitting))


def choose_step_tokens(memory: DeviceMemory, config: CacheConfig, costs: Costs) -> int:
    return config.chunk_tokens or memory.step_tokens(costs.full_chunk)


def choose_limits(
    memory: DeviceMemory, config: CacheConfig, costs: Costs, trained_context: int
) -> Limits:
    if config.context and config.context > trained_context:
        raise MoesplitError(
            f"--context {config.context} is more than the model's own {trained_context} tokens"
        )
    if config.context and config.kv_tokens and config.context > config.kv_tokens:
        raise MoesplitError(
            f"--context {config.context} does not fit in --kv-tokens {config.kv_tokens}"
        )
    step_tokens = choose_step_tokens(memory, config, costs)
    kv_tokens = config.kv_tokens or _default_kv_tokens(memory, config, step_tokens, trained_context)
    most = Limits(pages=-(-kv_tokens // PAGE_TOKENS))
    return replace(
        most,
        step_tokens=step_tokens,
        sequences=min(most.sequences, step_tokens),
        outputs=min(most.outputs, step_tokens),
        kv_type=config.kv_type,
        context=config.context or min(trained_context, kv_tokens),
        states=memory.states(step_tokens),
        window_pages=memory.footprint.window_pages(most.pages, step_tokens),
        window=memory.footprint.window,
    )
