"""What to say to someone who types a flag of llama-server's or of vLLM's."""

from collections.abc import Set

_OURS = {
    "context": "-c --ctx-size --max-model-len",
    "kv-type": "-ctk -ctv --cache-type-k --cache-type-v --kv-cache-dtype",
    "threads": "-t -tb --threads-batch",
    "chunk-tokens": "-b -ub --batch-size --ubatch-size --max-num-batched-tokens",
    "max-output-tokens": "-n --predict --n-predict --max-tokens",
    "image-tokens": "--image-max-tokens",
    "mmproj": "-mm --no-mmproj",
    "alias": "-a --served-model-name",
    "temperature": "--temp",
    "repetition-penalty": "--repeat-penalty",
    "penalty-last-n": "--repeat-last-n",
    "chat-template": "--chat-template-file",
    "https-cert": "--ssl-cert-file --ssl-certfile",
    "https-key": "--ssl-key-file --ssl-keyfile",
    "device": "-dev -mg --main-gpu",
    "device-experts": "-cmoe -ncmoe --cpu-moe --n-cpu-moe -ot --override-tensor",
    "experts": "--rpc",
    "cache-dir": "--slot-save-path",
    "kv-tokens": "-cram --cache-ram --gpu-memory-utilization",
    "draft-tokens": "--draft-max --draft-n",
    "log-level": "-v -lv --verbose --log-verbosity --log-disable",
    "cors-origins": "--allowed-origins",
}
_OTHERWISE = {
    "give the model without a flag, as MODEL": "-m --model -hf -hfr --hf-repo -mu --model-url",
    "leave it out, since all but the experts is on the GPU if there is one": (
        "-ngl --gpu-layers --n-gpu-layers"
    ),
    "leave it out, since up to 64 requests run at once": "-np --parallel --max-num-seqs",
    "leave it out, since moesplit always does that": (
        "-fa --flash-attn --jinja -cb --cont-batching --metrics --numa --no-mmap -kvu --kv-unified "
        "--enable-prefix-caching --tool-call-parser --reasoning-parser --reasoning-format -rtr"
    ),
    "set that in each request": "-s --seed --chat-template-kwargs --grammar --json-schema",
    "leave it out, since moesplit has nothing like it": (
        "--mlock --no-webui --reasoning-budget -tp --tensor-parallel-size -ts --tensor-split"
    ),
    "moesplit has no embeddings, LoRA or separate draft model": (
        "--embedding --embeddings --reranking --lora --lora-scaled -md --model-draft"
    ),
}


def advice_for(option: str, names: Set[str]) -> str | None:
    """`names` are the command's own flags, without their dashes."""
    for name, theirs in _OURS.items():
        if option in theirs.split() and name in names:
            return f"here that is --{name}"
    return next((advice for advice, theirs in _OTHERWISE.items() if option in theirs.split()), None)
