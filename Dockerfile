# An image that builds and serves. The NVIDIA container runtime supplies the driver, and no CUDA toolkit is needed.
#
#   docker build -t mpkc .
#   docker run --gpus all -p 127.0.0.1:8000:8000 -v mpkc:/data mpkc serve Qwen/Qwen3-8B --host 0.0.0.0
FROM python:3.12-slim

# With a driver for CUDA 13, this may be cu13,serve.
ARG EXTRAS=cu12,serve

COPY pyproject.toml README.md LICENSE /opt/mpkc/
COPY configs /opt/mpkc/configs
COPY mpkc /opt/mpkc/mpkc
COPY runtime_loader /opt/mpkc/runtime_loader
RUN pip install --no-cache-dir "/opt/mpkc[$EXTRAS]" && mkdir -p /data && chmod 1777 /data

# All that is downloaded or compiled goes to /data. HOME catches the caches of other libraries.
ENV HOME=/data HF_HOME=/data/huggingface MPKC_CACHE_DIR=/data/mpkc NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /data
WORKDIR /data
USER 1000:1000
EXPOSE 8000

ENTRYPOINT ["mpkc"]
CMD ["--help"]
