# Gives each site the CUDA image and one of this machine's NVIDIA GPUs, which is card 0 unless a
# variable such as FEDMEADOW_GPU_1=1 names another. See docs/guides/deploying.md.
services:
  client-0:
    image: fedmeadow:cuda
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        TORCH_INDEX: https://pypi.org/simple
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${FEDMEADOW_GPU_0:-0}"], capabilities: [gpu]}

  client-1:
    image: fedmeadow:cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${FEDMEADOW_GPU_1:-0}"], capabilities: [gpu]}

  client-2:
    image: fedmeadow:cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${FEDMEADOW_GPU_2:-0}"], capabilities: [gpu]}
