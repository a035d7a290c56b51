# Gives the sites this machine's NVIDIA GPUs: docker compose -f compose.yaml -f compose.gpu.yaml up
x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  client-0: *gpu
  client-1: *gpu
  client-2: *gpu
