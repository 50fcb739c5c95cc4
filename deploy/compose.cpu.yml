# For a machine without a GPU: docker compose -f docker-compose.yml -f deploy/compose.cpu.yml up
services:
  head:
    image: moray:cpu
    environment:
      MORAY_DEVICE: cpu
  worker:
    image: moray:cpu
    build:
      args: {BASE: "ubuntu:24.04", EXTRAS: "", ARCHITECTURES: ""}
    deploy: !reset null
