# docker build -t trtserve .                     the GPU image, with TensorRT and pycuda
# docker build -t trtserve:cpu --target cpu .    the CPU image
#
# See docs/docker.md.

# Any image of the Debian family that has Python 3.11 or later, or whose apt offers it.
ARG BASE_IMAGE=python:3.11-slim-bookworm


FROM ${BASE_IMAGE} AS base
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates tini $(command -v python3 >/dev/null || echo python3) \
    && rm -rf /var/lib/apt/lists/*


# pip lives outside the environment that it fills, so that the final images have none.
FROM base AS build
RUN if [ "$(command -v python3)" = /usr/bin/python3 ]; then \
        apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3-venv; \
    fi \
    && python3 -m venv /opt/pip \
    && python3 -m venv --without-pip /opt/trtserve/venv
COPY constraints.txt /src/
ENV PIP_CONSTRAINT=/src/constraints.txt PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src


FROM build AS build-cpu
ARG CPU_EXTRAS=
COPY . /src/
RUN --mount=type=cache,target=/root/.cache/pip \
    /opt/pip/bin/pip --python /opt/trtserve/venv/bin/python install ".${CPU_EXTRAS:+[$CPU_EXTRAS]}"


FROM build AS build-gpu
# Extras from pyproject.toml, joined by commas. Without `tensorrt`, the image runs on TensorRT-RTX.
ARG EXTRAS=tensorrt,pycuda
COPY .ci/build-pycuda /src/.ci/
RUN case "$EXTRAS" in *pycuda*) \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
            g++ $([ "$(command -v python3)" != /usr/bin/python3 ] || echo python3-dev) \
        && bash .ci/build-pycuda /opt/trtserve/venv/bin/python ;; \
    esac
COPY . /src/
RUN --mount=type=cache,target=/root/.cache/pip \
    /opt/pip/bin/pip --python /opt/trtserve/venv/bin/python install ".${EXTRAS:+[$EXTRAS]}"
# Naming a TensorRT back end is what refuses a host with no GPU. ENV cannot depend on the extras, so a
# launcher, first on PATH, supplies the default.
RUN case "$EXTRAS," in *tensorrt,*) backend=tensorrt ;; *) backend=tensorrt-rtx ;; esac \
    && mkdir /opt/trtserve/bin \
    && printf '#!/bin/sh\nexport TRTSERVE_BACKEND="${TRTSERVE_BACKEND:-%s}"\nexec %s "$@"\n' \
        "$backend" /opt/trtserve/venv/bin/trtserve >/opt/trtserve/bin/trtserve \
    && chmod 755 /opt/trtserve/bin/trtserve


FROM base AS runtime
RUN groupadd --gid 10001 trtserve \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /data --shell /usr/sbin/nologin trtserve \
    && install -d -o 10001 -g 10001 -m 700 /data
# HOME is the volume too, so that hub downloads and the driver's kernel cache outlive the container.
ENV PATH=/opt/trtserve/bin:/opt/trtserve/venv/bin:$PATH \
    HOME=/data \
    TRTSERVE_DATA_DIR=/data \
    TRTSERVE_HOST=0.0.0.0 \
    TRTSERVE_PORT=8000 \
    TRTSERVE_GRPC_PORT=8001
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000 8001
# The server is ready once its models are built, and one build may take an hour (--build-timeout).
HEALTHCHECK --interval=15s --timeout=5s --start-period=1h --retries=3 CMD ["python3", "-I", "-c", \
    "import http.client, os, sys; server = http.client.HTTPConnection(os.environ['TRTSERVE_HOST'], int(os.environ['TRTSERVE_PORT']), timeout=4); server.request('GET', '/v2/health/ready'); sys.exit(server.getresponse().status != 200)"]
# Process 1 ignores a signal that it has no handler for, as the server has none while it tests the GPU.
ENTRYPOINT ["tini", "-s", "--", "trtserve"]
CMD ["serve"]


FROM runtime AS cpu
COPY --from=build-cpu /opt/trtserve /opt/trtserve


FROM runtime AS gpu
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-gpu /opt/trtserve /opt/trtserve
