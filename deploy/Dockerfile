# From the repository's root:
#
#   docker build -f deploy/Dockerfile -t tensorferry .
#   docker build -f deploy/Dockerfile -t tensorferry:python --target python .
#
# BASE is Debian 12, or an image with the same packages. It needs nothing of CUDA: the build takes
# the headers from PyPI, and the node supplies the driver.
ARG BASE=debian:12-slim

FROM ${BASE} AS build
WORKDIR /src
COPY dev .
RUN ./dev packages
COPY . .
# One build gives both the package and the program, which is inside it. /packages lists the
# Debian packages whose libraries they load.
RUN python3 -m venv /opt/tensorferry \
    && /opt/tensorferry/bin/pip install --no-cache-dir '.[client,tracing]' \
    && cd /opt/tensorferry/lib/python3*/site-packages/tensorferry \
    && install -s bin/tensorferry /tensorferry \
    && ldd /tensorferry _core*.so | grep -oP '=> \K/\S+' | xargs realpath | sed 's|^/usr|*|' \
       | xargs dpkg-query -S | grep -v '^diversion' | cut -d : -f 1 | sort -u >/packages

# libfabric and its drivers are loaded at run time, so ldd does not show them.
FROM ${BASE} AS libraries
COPY --from=build /packages /tmp/packages
RUN apt-get update \
    && xargs apt-get install -y --no-install-recommends ibverbs-providers libfabric1 </tmp/packages \
    && rm -rf /var/lib/apt/lists/* /tmp/packages \
    && useradd --uid 10001 --home-dir /var/tmp --no-create-home tensorferry
COPY docs/examples/echo.yaml /usr/share/tensorferry/
# NVIDIA's runtime reads the first. GKE instead mounts the driver at /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
    PATH=$PATH:/usr/local/nvidia/bin
ENTRYPOINT ["tensorferry"]
CMD ["up", "/usr/share/tensorferry/echo.yaml"]

FROM libraries AS python
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3 ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/tensorferry /opt/tensorferry
ENV PATH=/opt/tensorferry/bin:$PATH PYTHONUNBUFFERED=1
USER 10001:10001

FROM libraries AS runtime
COPY --from=build /tensorferry /usr/local/bin/
USER 10001:10001
