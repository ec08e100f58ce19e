# Targets: cpu (the default) and gpu. Both images need the same python3, 3.11 or newer, at the same path.
ARG BUILD_IMAGE=python:3.11-slim-bookworm
ARG RUNTIME_IMAGE=python:3.11-slim-bookworm

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY pyproject.toml requirements.txt README.md LICENSE ./
COPY engine/graphmill_engine engine/graphmill_engine
COPY service/graphmill service/graphmill
RUN python3 -m venv /opt/graphmill \
    && /opt/graphmill/bin/pip install --no-cache-dir -c requirements.txt ".[data,grpc,otel,s3,text]"

FROM build AS build-gpu
# cuda13 needs driver 580 or newer on the host, and a Turing card or newer. cuda12 needs 525.
ARG CUDA=cuda13
COPY requirements-${CUDA}.txt ./
RUN /opt/graphmill/bin/pip install --no-cache-dir -c requirements.txt -c requirements-${CUDA}.txt ".[${CUDA}]"

FROM ${RUNTIME_IMAGE} AS runtime
RUN groupadd --gid 10001 graphmill \
    && useradd --no-log-init --uid 10001 --gid 10001 --home-dir /tmp --no-create-home graphmill \
    && install -d -o graphmill -g graphmill /var/lib/graphmill
# With its home in /tmp, the container runs on a read-only root.
ENV PATH=/opt/graphmill/bin:$PATH \
    HOME=/tmp \
    GRAPHMILL_HOST=0.0.0.0 \
    GRAPHMILL_PORT=8000 \
    GRAPHMILL_STORE=/var/lib/graphmill
COPY deploy/healthcheck.py /opt/healthcheck.py
USER 10001:10001
VOLUME /var/lib/graphmill
# The second is for gRPC, which GRAPHMILL_GRPC_PORT=8001 turns on.
EXPOSE 8000 8001
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["python3", "/opt/healthcheck.py"]
ENTRYPOINT ["graphmill"]
CMD ["serve"]

FROM runtime AS gpu
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-gpu /opt/graphmill /opt/graphmill

FROM runtime AS cpu
COPY --from=build /opt/graphmill /opt/graphmill
