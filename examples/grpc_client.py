"""Streams a completion with nothing but the .proto file and grpcio: grpc_client.py [ADDR]

In another language, give protoc the same file.
"""

import os
import sys
from pathlib import Path

import grpc

# grpcio compiles the file as it imports it, and looks for it on Python's path.
sys.path.append(str(Path(__file__).resolve().parents[1] / "protos/moesplit/v1"))
messages, services = grpc.protos_and_services("inference.proto")

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
token = os.environ.get("MOESPLIT_TOKEN")
request = messages.GenerateRequest(
    prompt=[messages.Piece(text="The capital of France is")],
    sampling=messages.Sampling(temperature=0),
    max_tokens=16,
)

with grpc.insecure_channel(address) as channel:
    metadata = [("authorization", f"Bearer {token}")] if token else []
    for response in services.InferenceStub(channel).Generate(request, metadata=metadata):
        print(response.text, end="", flush=True)
        if response.finish_reason:
            reason = messages.FinishReason.Name(response.finish_reason)
            print(f"\n{response.usage.completion_tokens} tokens, {reason}")
