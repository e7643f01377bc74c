# docker build -t fuseline .                        with the CUDA provider and Triton
# docker build -t fuseline --build-arg EXTRAS= .    for the CPU alone
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
ARG EXTRAS=cuda
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make
WORKDIR /src
COPY . .
RUN python -m venv /opt/fuseline \
    && /opt/fuseline/bin/pip install --no-cache-dir --constraint constraints.txt \
        ".${EXTRAS:+[$EXTRAS]}"

FROM ${BASE}
RUN useradd --uid 10001 --create-home fuseline && install --directory --owner fuseline /data
COPY --from=build /opt/fuseline /opt/fuseline
ENV PATH=/opt/fuseline/bin:$PATH \
    FUSELINE_DATA_DIR=/data \
    FUSELINE_HOST=0.0.0.0 \
    ORT_DISABLE_TELEMETRY=1
USER 10001
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=60s CMD ["python", "-c", "import os, urllib.request as r; r.urlopen(f\"http://127.0.0.1:{os.environ.get('FUSELINE_PORT', 8000)}/healthz\")"]
ENTRYPOINT ["fuseline"]
CMD ["serve"]
