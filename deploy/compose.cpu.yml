# For a machine without a GPU: docker compose -f docker-compose.yml -f deploy/compose.cpu.yml up
x-node: &node
  image: moray:cpu
  build:
    args: {BASE: "ubuntu:24.04", EXTRAS: "", ARCHITECTURES: ""}

services:
  head:
    <<: *node
    environment:
      MORAY_DEVICE: cpu
  worker:
    <<: *node
    deploy: !reset null
