# The demo. docs/preemption.md says how to run it, and what to keep in an image of your own.
FROM python:3.12.12-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home trainer \
    && install --directory --owner trainer /data

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src

USER 1000
WORKDIR /data

# The history outlives the container, on the volume of the checkpoints.
RUN mkdir --parents ~/.local/state/trainmon && ln --symbolic /data/history ~/.local/state/trainmon/

# Process 1 ignores SIGTERM until it has a handler, and a shell passes none on. tini sends it to
# the whole process group, so the trainer gets it either way.
ENTRYPOINT ["tini", "-g", "--"]
CMD ["trainmon", "demo"]
