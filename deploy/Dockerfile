# Untested: this image has never been built. From the repository's root:
#   docker build --file deploy/Dockerfile --tag hicache .
FROM python:3.11-slim-bookworm

# On a GPU, Triton compiles a small launcher at start-up. torch's wheel brings the CUDA libraries.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY hicache /src/hicache
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[events,s3,valkey]"

# Downloaded models, compiled kernels and the local store all lie under /cache.
RUN useradd --uid 1000 --create-home hicache && install --directory --owner hicache /cache
USER 1000
ENV XDG_CACHE_HOME=/cache TRITON_CACHE_DIR=/cache/triton HICACHE_HOST=0.0.0.0
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["hicache", "serve"]
