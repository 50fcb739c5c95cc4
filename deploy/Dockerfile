# One image for the head and the workers. Build it in the repository's root:
#   docker build -f deploy/Dockerfile -t moray:cuda .
# Every start needs nvcc to find or compile the kernels: that of the cuda extra, or else the base's.
ARG BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04
FROM ${BASE}

RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ ninja-build procps python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home --home-dir /srv/moray moray \
    && python3 -m venv /opt/moray
ENV PATH=/opt/moray/bin:${PATH}

ARG EXTRAS=cuda
RUN --mount=target=/source pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

USER 10001
WORKDIR /srv/moray
ENV HOME=/srv/moray
ENV HF_HOME=/srv/moray/models
# With these and the file below, a plain `ray start`, such as KubeRay's, reports nothing and asks no cloud
# metadata address.
ENV RAY_USAGE_STATS_ENABLED=0
ENV RAY_USAGE_STATS_REPORT_URL=none:
# It also leaves ranks their usual priority.
ENV RAY_worker_niceness=0

# A new volume takes its owner and its content from the folder that it covers.
ARG ARCHITECTURES="sm_80 sm_86 sm_89 sm_90a sm_100 sm_120"
RUN echo '{}' > ray_bootstrap_config.yaml \
    && mkdir -p models checkpoints .cache && mkdir -m 700 .ray \
    && for target in ${ARCHITECTURES}; do moray kernels build --arch "$target" || exit 1; done

EXPOSE 8000 50051
ENTRYPOINT []
CMD ["moray", "serve", "--host", "0.0.0.0"]
