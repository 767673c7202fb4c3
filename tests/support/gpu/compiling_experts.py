"""As `compiling`, for the experts' kernels at real models' shapes and types."""

import json
import sys

from triton.backends.compiler import GPUTarget

from attention_service.backends.torch.experts import (
    ExpertForm,
    ExpertMatrix,
    ExpertStack,
    ExpertVectors,
    NodeSums,
)
from attention_service.backends.triton.experts.ops import TritonExpertOps
from attention_service.ops import Routing
from benchmarks.gpu.disassembly import barriers_of, compile_launch
from moesplit._kernels import Activation
from moesplit.weights.gating import Gating
from tests.support.gpu.compiling import empty, resources
from tests.support.gpu.launches import intercepted

# Experts, those of a token, the hidden size, the width, and the types of gate, up and down.
MODELS = {
    "qwen3-30b": (128, 8, 2048, 768, "Q4_K Q4_K Q6_K"),
    "granite": (32, 8, 1024, 512, "Q8_0 Q8_0 Q8_0"),
    "mixtral": (8, 2, 4096, 14336, "Q5_K Q5_K Q4_K"),
    "gpt-oss": (128, 4, 2880, 2880, "MXFP4 MXFP4 MXFP4"),
    "gemma4": (128, 8, 2816, 704, "Q3_K Q3_K Q5_0"),
    "qwen3-next": (512, 10, 2048, 512, "IQ4_XS IQ4_XS IQ4_NL"),
    "glm-4.5-air": (128, 8, 4096, 1408, "Q2_K Q2_K Q5_1"),
    "v3": (256, 8, 7168, 2048, "IQ1_S IQ1_S IQ2_XXS"),
    "kimi": (384, 8, 7168, 2048, "IQ2_S IQ3_XXS IQ3_S"),
    "olmoe": (64, 8, 2048, 1024, "BF16 Q4_0 F32"),
}
ACTIVATIONS = {"gpt-oss": Activation.CLAMPED_SWIGLU, "gemma4": Activation.GEGLU}


def stack_of(name):
    experts, _, hidden, width, types = MODELS[name]
    types = types.split()
    gate = ExpertMatrix(types[0], width, hidden, 0)
    up = ExpertMatrix(types[1], width, hidden, gate.end)
    down = ExpertMatrix(types[2], hidden, width, up.end)
    form = ExpertForm(gate, up, down, Gating(ACTIVATIONS.get(name, Activation.SWIGLU)))
    biases = tuple(empty(experts, each.rows) for each in form.matrices if name == "gpt-oss")
    return ExpertStack(
        form, empty(4, form.nbytes).byte(), empty(experts).int(), ExpertVectors(biases)
    )


def main(capability, *names):
    target = GPUTarget("cuda", int(capability), 32)
    launches = []

    def compile_instead(kernel, grid, args, options):
        case = {"kernel": kernel.__name__, "model": name, "tokens": tokens}
        compiled = compile_launch(target, kernel, args, options)
        launches.append(case | resources(compiled) | {"barriers": barriers_of(compiled)})

    ops = TritonExpertOps()
    for name in names or MODELS:
        experts, top_k, hidden, _, _ = MODELS[name]
        for tokens in (1, 64, 4096):
            routing = Routing(empty(tokens, top_k).int(), empty(tokens, top_k))
            with intercepted(compile_instead):
                products = ops.start(empty(tokens, hidden), routing, experts, in_parts=False)
                ops.multiply(products, stack_of(name))
                ops.total(products, NodeSums(empty(tokens, hidden), empty(tokens).int()))
    print(json.dumps(launches))


if __name__ == "__main__":
    main(*sys.argv[1:])
