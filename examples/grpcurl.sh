#!/bin/sh
# Calls the attention service through reflection: grpcurl.sh [ADDR]
set -eu
address=${1:-127.0.0.1:50051}

call() {
  grpcurl -plaintext ${MOESPLIT_TOKEN:+-H "authorization: Bearer $MOESPLIT_TOKEN"} "$@"
}

call "$address" list moesplit.v1.Inference
call "$address" grpc.health.v1.Health/Check
call -d '{"pieces": [{"text": "The capital of France is"}]}' "$address" moesplit.v1.Inference/Tokenize
call -d '{"prompt": [{"text": "The capital of France is"}], "sampling": {"temperature": 0}, "max_tokens": 4}' \
  "$address" moesplit.v1.Inference/Generate
