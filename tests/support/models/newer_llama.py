"""A script for the interpreter that has llama-cpp-python: `logits` of llama_reference.cpp."""

import sys

import llama_cpp
import numpy as np

*options, path, prefill = sys.argv[1:]
prefill = int(prefill)
ids = np.frombuffer(sys.stdin.buffer.read(), np.int32).tolist()
model = llama_cpp.Llama(
    path,
    **dict.fromkeys(["n_ctx", "n_batch", "n_ubatch"], len(ids)),
    **dict.fromkeys(["n_threads", "n_threads_batch"], 1),
    **dict.fromkeys(["type_k", "type_v"], llama_cpp.GGML_TYPE_F32),
    flash_attn="--flash" in options,
    logits_all=True,
)
model.eval(ids[:prefill])
for token in ids[prefill:]:
    model.eval([token])
sys.stdout.buffer.write(model.scores[: len(ids)].tobytes())
