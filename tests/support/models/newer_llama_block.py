"""A script for the interpreter that has llama-cpp-python: the logits of a prediction block."""

import ctypes
import sys
from pathlib import Path

import llama_cpp as lib
import numpy as np

path = Path(sys.argv[1])
ids = np.frombuffer(sys.stdin.buffer.read(), np.int32).tolist()
lib.llama_backend_init()


def start(file, kind):
    options = lib.llama_model_default_params()
    options.load_mtp = True
    model = lib.llama_model_load_from_file(bytes(file), options)
    options = lib.llama_context_default_params()
    options.n_ctx = options.n_batch = options.n_ubatch = 256
    options.n_threads = options.n_threads_batch = 1
    options.type_k = options.type_v = lib.GGML_TYPE_F32
    options.flash_attn_type = 0
    options.ctx_type = kind
    return model, lib.llama_init_from_model(model, options)


def run(context, states=None):
    batch = lib.llama_batch_ext_init(context)
    for position, token in enumerate(ids):
        index = lib.llama_batch_ext_add_token(batch, 0, token)
        lib.llama_batch_ext_set_pos(batch, index, (lib.llama_pos * 4)(*[position] * 3, 0))
        lib.llama_batch_ext_set_output_logits(batch, index, True)
        if states is not None:
            row = states[position].ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            lib.llama_batch_ext_set_embd_state(batch, index, lib.llama_embd(row, 1, width))
    assert lib.llama_process(context, lib.LLAMA_PROCESS_TYPE_DECODE, batch) == 0


model, context = start(path, 0)
width = lib.llama_model_n_embd_out(model)
lib.llama_set_embeddings_nextn(context, True, False)
run(context)
results = np.ctypeslib.as_array(lib.llama_get_embeddings_nextn(context), (len(ids), width))

separate = path.with_name(f"mtp-{path.name}")
_, block = start(separate if separate.exists() else path, lib.LLAMA_CONTEXT_TYPE_MTP)
run(block, np.vstack([np.zeros((1, width), np.float32), results[:-1]]))
vocabulary = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))
logits = np.ctypeslib.as_array(lib.llama_get_logits(block), (len(ids), vocabulary))
sys.stdout.buffer.write(logits.tobytes())
