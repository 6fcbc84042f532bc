# Any Debian or Ubuntu with Python 3.14 and its headers. CUDA comes with PyTorch's wheels, and the
# container runtime supplies the driver, so one image serves machines with and without a GPU.
ARG BASE=python:3.14-slim
FROM ${BASE}

# Triton compiles its launchers with gcc. Without the verbs libraries, NCCL falls back to TCP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates gcc libc6-dev \
        ibverbs-providers libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/* \
    && python3.14 -m venv /opt/shardvec

COPY . /tmp/source
RUN /opt/shardvec/bin/pip install --no-cache-dir -c /tmp/source/constraints.txt '/tmp/source[faiss,serving,tensorboard,tokenizers,tune]' \
    && rm -rf /tmp/source \
    && useradd --create-home shardvec \
    && chmod 1777 /home/shardvec

# Kernels are cached under HOME, which stays writable with `docker run --user`.
# Pyxis adds the driver only if NVIDIA_VISIBLE_DEVICES is set.
ENV HOME=/home/shardvec \
    PATH=/opt/shardvec/bin:$PATH \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER shardvec
WORKDIR /home/shardvec
ENTRYPOINT ["shardvec"]
CMD ["demo"]
