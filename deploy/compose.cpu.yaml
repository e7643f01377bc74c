# For a machine with no GPU:
#   docker compose -f deploy/compose.yaml -f deploy/compose.cpu.yaml up
services:
  fuseline:
    build:
      target: cpu
    image: fuseline:cpu
    deploy: !reset null
