# docker compose -f docker/compose.yaml up --scale expert=3
name: moesplit

x-service: &service
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: cpu
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-environment: &environment
  MOESPLIT_TOKEN: ${MOESPLIT_TOKEN:-}
  MOESPLIT_DRAIN_WAIT: "25"

services:
  # Each replica has an address and a host name of its own, and the service's name gives them all.
  expert:
    <<: *service
    command:
      [expert, --from, "attention:50051", --listen, "0.0.0.0:50052", --stream-listen, "0.0.0.0:50053"]
    volumes:
      - data:/data # each replica takes a folder of its own there
    stop_grace_period: 35s # beyond --drain-wait
    environment:
      <<: *environment
      MOESPLIT_THREADS: ${EXPERT_THREADS:-}
      MOESPLIT_SHARE_FOLDER: /data/sockets # so that a GPU copies experts from the nodes' memory
    # A node's budget follows its limit. Without one, each would count on the whole host.
    mem_limit: ${EXPERT_MEMORY:-4g}

  attention:
    <<: *service
    command:
      - attention
      - ${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}
      - --listen=0.0.0.0:50051
      - --experts=expert:50052
    volumes:
      - data:/data
      - ${MODELS:-models}:/models:ro
    stop_grace_period: 35s
    environment:
      <<: *environment
      HF_TOKEN: ${HF_TOKEN:-}
      MOESPLIT_WIRE: exact # on one host the bytes are cheap, and scaling changes no answer
    mem_limit: ${ATTENTION_MEMORY:-4g}
    # Any order can start. This one stops attention first, so that running requests finish.
    depends_on: [expert, gateway]

  gateway:
    <<: *service
    command: [gateway, --attention, "attention:50051"]
    environment:
      MOESPLIT_TOKEN: ${MOESPLIT_TOKEN:-}
      MOESPLIT_API_KEY: ${MOESPLIT_API_KEY:-}
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]

volumes:
  data:
  models:
