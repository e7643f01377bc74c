# docker build -t fuseline .                     serves on the GPU, or stops and says why
# docker build -t fuseline:cpu --target cpu .    serves on the CPU, and is far smaller
FROM debian:bookworm-20260824-slim AS base
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 tini \
    && rm -rf /var/lib/apt/lists/*

# The stages that fill /opt/fuseline. The dependencies are a layer of their own, which a change to
# the sources leaves in the cache.
FROM base AS installer
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install --yes --no-install-recommends cmake g++ make python3-pip \
    && python3 -m venv --without-pip /opt/fuseline
WORKDIR /src
COPY constraints.txt pyproject.toml ./
# As a variable, the constraints also pin the build back end.
ENV PIP_CONSTRAINT=/src/constraints.txt PIP_NO_CACHE_DIR=1 PIP_PYTHON=/opt/fuseline/bin/python
RUN python3 -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
        print(*project['dependencies'], sep='\n', file=open('base.txt', 'w')); \
        print(*project['optional-dependencies']['cuda'], sep='\n', file=open('cuda.txt', 'w'))"

FROM installer AS package
COPY . .
RUN pip install --no-deps .

FROM installer AS cpu-dependencies
RUN sed --in-place s/onnxruntime-gpu/onnxruntime/ base.txt && pip install --requirement base.txt

FROM installer AS gpu-dependencies
RUN pip install --requirement base.txt --requirement cuda.txt

# What both images share. Only /data is ever written, so the root may be read-only. The service
# clears /data/scratch at start.
FROM base AS service
RUN groupadd --gid 10001 fuseline \
    && useradd --uid 10001 --gid 10001 --home-dir /data --no-log-init fuseline \
    && install --directory --owner fuseline --group fuseline /data /data/scratch
ENV PATH=/opt/fuseline/bin:$PATH \
    HOME=/data \
    TMPDIR=/data/scratch \
    FUSELINE_DATA_DIR=/data \
    FUSELINE_HOST=0.0.0.0 \
    FUSELINE_GRPC_PORT=8001 \
    ORT_DISABLE_TELEMETRY=1
WORKDIR /data
USER 10001:10001
VOLUME /data
EXPOSE 8000 8001
# A cold driver can take two minutes to answer.
HEALTHCHECK --start-period=3m --timeout=10s CMD ["python", "-c", "import http.client, os; \
c = http.client.HTTPConnection('127.0.0.1', int(os.getenv('FUSELINE_PORT') or 8000)); \
c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
# tini reaps the compilers that a killed build leaves behind.
ENTRYPOINT ["tini", "--", "fuseline"]
CMD ["serve"]

FROM service AS cpu
COPY --from=cpu-dependencies /opt/fuseline /opt/fuseline
COPY --from=package /opt/fuseline /opt/fuseline
ENV FUSELINE_DEVICE=cpu

# Last, so that it is the default. The CUDA libraries and the Triton compiler come from pip, and the
# driver from the host. NVIDIA's container toolkit reads the NVIDIA_ variables, and refuses too old
# a driver. Some Kubernetes hosts mount the driver under /usr/local/nvidia.
FROM service AS gpu
COPY --from=gpu-dependencies /opt/fuseline /opt/fuseline
COPY --from=package /opt/fuseline /opt/fuseline
ENV FUSELINE_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NVIDIA_REQUIRE_CUDA="cuda>=13.0" \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
