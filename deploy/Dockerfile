# From the clone's root: docker build --file deploy/Dockerfile --tag kvferry .
FROM python:3.15-slim
RUN --mount=source=pyproject.toml,target=/source/pyproject.toml \
    --mount=source=README.md,target=/source/README.md \
    --mount=source=src,target=/source/src,rw \
    pip install --no-cache-dir "/source[cluster]" \
    && useradd --uid 7470 --no-create-home kvferry
USER 7470
# Kernels are compiled for the host's processor, so they cannot be part of the image.
ENV NUMBA_CACHE_DIR=/tmp/kernels KVFERRY_LISTEN=tcp://0.0.0.0:7470 KVFERRY_HTTP=0.0.0.0:9400
EXPOSE 7470 9400
ENTRYPOINT ["kvferry"]
CMD ["serve"]
