# Three images: cpu, xrt and triton. From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t amdinfer-triton:cpu .
ARG DEBIAN_IMAGE=docker.io/library/debian:12-slim
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:26.07-py3


FROM ${DEBIAN_IMAGE} AS cpu
ARG EXTRAS=image
ENV PATH=/opt/amdinfer/bin:${PATH} \
    AMDINFER_CACHE_DIR=/var/cache/amdinfer \
    ORT_DISABLE_TELEMETRY=1
COPY . /usr/src/amdinfer
# Triton is fetched now, so that a container starts with no network and on a read-only root.
RUN sh /usr/src/amdinfer/docker/install.sh "${EXTRAS}" \
    && python -c "import shutil; from amdinfer_server.triton import embedded; shutil.move(embedded.fetch(), '/opt/triton')" \
    && rm -r /var/cache/amdinfer/*
ENV AMDINFER_TRITON=/opt/triton
USER 10001:10001
WORKDIR /models
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --timeout=10s --start-period=10m CMD ["amdinfer-healthcheck"]
ENTRYPOINT ["tini", "-s", "--"]
# Loopback only: this Triton is 2.51, which has known remote flaws.
CMD ["tritonserver", "--model-repository=/models"]


FROM cpu AS xrt
USER root
# Debian's XRT looks for its driver in $XILINX_XRT/lib.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends libxrt1 \
    && rm -rf /var/lib/apt/lists/* \
    && mkdir -p /opt/xilinx/xrt \
    && ln -s /usr/lib/x86_64-linux-gnu /opt/xilinx/xrt/lib
ENV XILINX_XRT=/opt/xilinx/xrt
USER 10001:10001


FROM ${TRITON_IMAGE} AS triton
ARG EXTRAS=cuda,image
# ONNX Runtime is built for TensorRT 10, which is not the base image's.
ARG TENSORRT=
# Our `tritonserver` comes first, and starts NVIDIA's from /opt/tritonserver.
ENV PATH=/opt/amdinfer/bin:${PATH} \
    AMDINFER_CACHE_DIR=/var/cache/amdinfer \
    ORT_DISABLE_TELEMETRY=1
COPY . /usr/src/amdinfer
# The two builds of ONNX Runtime install the same files, so one must go first.
RUN sh /usr/src/amdinfer/docker/install.sh "${EXTRAS}" \
    && unset PYTHONPATH \
    && pip uninstall -y onnxruntime \
    && pip install --no-cache-dir 'onnxruntime-gpu<1.33' ${TENSORRT:+'tensorrt-cu13-libs<11'} \
    && amdinfer install-backends /opt/tritonserver/backends
# NVIDIA's PYTHONPATH (for DALI) would hide our packages. install.sh has put it after them instead.
ENV PYTHONPATH=
# The base image says "all", which shows every GPU to a pod that asked for none. A grant of GPUs overrides this.
ENV NVIDIA_VISIBLE_DEVICES=void
USER 10001:10001
WORKDIR /models
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --timeout=10s --start-period=10m CMD ["amdinfer-healthcheck"]
ENTRYPOINT ["tini", "-s", "--", "/opt/nvidia/nvidia_entrypoint.sh"]
CMD ["tritonserver", "--model-repository=/models", "--http-address=0.0.0.0", "--grpc-address=0.0.0.0"]
