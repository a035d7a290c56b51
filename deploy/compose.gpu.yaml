# Gives the sites the CUDA image and this machine's NVIDIA GPUs. See docs/guides/deploying.md.
x-gpu: &gpu
  image: fedmeadow:cuda
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  client-0:
    <<: *gpu
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        TORCH_INDEX: https://pypi.org/simple
  client-1: *gpu
  client-2: *gpu
