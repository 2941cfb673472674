# From the checkout's root:
#   docker build -f deploy/Dockerfile --target cpu -t paged:cpu .
#   docker build -f deploy/Dockerfile --target cuda -t paged:cuda .
ARG BASE=docker.io/library/debian:12-slim

FROM ${BASE} AS compiler
WORKDIR /src
COPY dev ./
COPY scripts/setup.sh scripts/
RUN ./dev setup

FROM compiler AS build-cpu
COPY . .
RUN cmake -B build -G Ninja -DBUILD_TESTING=OFF -DPAGED_CUDA=OFF \
    && cmake --build build --target paged \
    && cmake --install build --prefix /out --strip --component program

# NVIDIA's own wheels pin cuDNN apart from CUDA, and are a fraction of the size of its development images.
FROM compiler AS build-cuda
RUN apt-get -qq -y --no-install-recommends install g++ python3-pip >/dev/null \
    && pip install --quiet --no-cache-dir --no-deps --root-user-action ignore --target /wheels \
        nvidia-cublas==13.1.0.3 nvidia-cuda-cccl==13.0.85 nvidia-cuda-crt==13.0.88 nvidia-cuda-nvcc==13.0.88 \
        nvidia-cuda-nvrtc==13.0.88 nvidia-cuda-runtime==13.0.96 nvidia-cudnn-cu13==9.19.0.56 nvidia-nvvm==13.0.88 \
    && mv /wheels/nvidia/cu13 /cuda \
    && mv /wheels/nvidia/cudnn/include/* /cuda/include/ \
    && mv /wheels/nvidia/cudnn/lib/* /cuda/lib/ \
    && ln -s lib /cuda/lib64 \
    && for name in libcudart.so.13 libcublasLt.so.13 libcudnn.so.9; do ln -s $name /cuda/lib/${name%.*}; done
COPY . .
RUN CUDA_HOME=/cuda cmake -B build -G Ninja -DBUILD_TESTING=OFF -DPAGED_CUDA=ON \
    && cmake --build build --target paged paged_cuda \
    && for part in program cuda; do cmake --install build --prefix /out --strip --component $part || exit; done \
    && xargs -a deploy/cuda-libraries.txt -I NAME cp /cuda/lib/NAME /out/lib/paged/ \
    && mkdir -p /out/share/doc && cp -r /wheels/nvidia_cublas-* /wheels/nvidia_cud*_cu13-* /wheels/nvidia_cuda_nvrtc-* /out/share/doc/

FROM ${BASE} AS runtime
# libcurl is for the hub, and brings the libssl that TLS needs. Group 0 is for clusters that pick the user themselves.
RUN apt-get -qq update \
    && apt-get -qq -y --no-install-recommends install ca-certificates libcurl4 >/dev/null \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* /var/cache/debconf/*-old /var/log/apt \
    && useradd --uid 10001 --user-group --no-log-init --home-dir /data --shell /usr/sbin/nologin paged \
    && install -d -o paged -g 0 -m 775 /data
# Nothing is written outside /data, so the root file system may be read-only.
ENV HOME=/data HF_HOME=/data/huggingface PAGED_PLAN_DIR=/data/plans PAGED_HOST=0.0.0.0
VOLUME /data
WORKDIR /data
USER 10001:10001
EXPOSE 8000
# The first start may download a large model.
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m \
    CMD paged status --url "${PAGED_URL:-http://127.0.0.1:${PAGED_PORT:-8000}}"
LABEL org.opencontainers.image.title=paged \
    org.opencontainers.image.description="Serves language models over the OpenAI API and gRPC"
ENTRYPOINT ["paged"]
CMD ["serve"]

FROM runtime AS cuda
COPY --from=build-cuda /out /usr/local
# The host brings the driver: NVIDIA's container toolkit reads these two variables, and GKE mounts it at that path.
# NVRTC finds its built-ins only on the library path.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility PAGED_DEVICE=cuda \
    LD_LIBRARY_PATH=/usr/local/lib/paged:/usr/local/nvidia/lib64

FROM runtime AS cpu
COPY --from=build-cpu /out /usr/local
