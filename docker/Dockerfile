# From the repository's root:
#   docker build -f docker/Dockerfile -t moesplit:cpu .
#   docker build -f docker/Dockerfile -t moesplit:cuda --target cuda .
ARG BASE=debian:12-slim

FROM ${BASE} AS python
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates libstdc++6 python3 \
    && rm -rf /var/lib/apt/lists/*


FROM python AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ python3-dev python3-pip python3-venv \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY . .
RUN python3 -m venv --without-pip /opt/moesplit \
    && pip wheel --no-cache-dir --no-deps --wheel-dir /wheels . \
    && pip --python /opt/moesplit/bin/python install --no-cache-dir /wheels/*.whl


FROM build AS build-cuda
# Such as torch==2.13.0, where the newest needs a newer driver than the host has.
ARG TORCH=torch
RUN pip --python /opt/moesplit/bin/python install --no-cache-dir "${TORCH}" \
    "$(echo /wheels/*.whl)[gpu]"


FROM python AS service
# Downloads, converted models and compiled GPU kernels all go under the home folder.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /data moesplit \
    && install -d -o moesplit -g moesplit /data
COPY docker/health.py /opt/health.py
ENV HOME=/data \
    PATH=/opt/moesplit/bin:$PATH \
    MOESPLIT_HOST=0.0.0.0 \
    MOESPLIT_METRICS_LISTEN=0.0.0.0:9090
WORKDIR /data
EXPOSE 8000 9090 50051 50052 50053
# A first start may download for hours. The first success ends the start period.
HEALTHCHECK --interval=10s --timeout=10s --start-period=6h CMD ["python3", "-I", "/opt/health.py"]
ENTRYPOINT ["moesplit"]
CMD ["--help"]


# torch brings CUDA's libraries, and the container runtime brings the driver.
FROM service AS cuda
# Triton compiles a small C extension to launch its kernels.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build-cuda /opt/moesplit /opt/moesplit
# Some clusters mount the driver in this folder without telling the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001


FROM service AS cpu
COPY --from=build /opt/moesplit /opt/moesplit
USER 10001:10001
