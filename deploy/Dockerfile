# From the repository's top: docker build --file deploy/Dockerfile --tag perdure .
FROM python:3.13-slim

RUN apt-get update \
    && apt-get install --yes --no-install-recommends git bubblewrap curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home perdure \
    && install --directory --owner perdure --mode 700 /data /workspace

RUN --mount=type=bind,target=/source,rw \
    pip install --no-cache-dir --constraint /source/constraints.txt '/source[postgres]'

USER 10001
WORKDIR /workspace
ENV PERDURE_HOME=/data PERDURE_LOG_FORMAT=json
EXPOSE 8321
HEALTHCHECK --interval=10s --start-period=30s CMD ["curl", "--silent", "--fail", "http://127.0.0.1:8321/readyz"]

# As the main process, a worker that gets SIGTERM waits for its commands.
ENTRYPOINT ["perdure"]
CMD ["serve", "--host", "0.0.0.0"]
