# Added to compose.yaml, it serves on a GPU. The host needs NVIDIA's container toolkit.
services:
  paged:
    image: paged:cuda
    build: { target: cuda }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
