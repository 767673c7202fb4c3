# docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up --build --scale expert=3
services:
  attention:
    image: moesplit:cuda
    pull_policy: build
    build:
      target: cuda
    environment:
      MOESPLIT_DEVICE: cuda:0 # so that a missing GPU is an error
    mem_limit: ${ATTENTION_MEMORY:-16g}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
