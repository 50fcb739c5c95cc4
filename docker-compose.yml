# MODEL=openai/gpt-oss-20b TP=2 docker compose up. docs/deployment.md has the rest.
name: moray

x-node: &node
  image: moray:cuda
  env_file: [{path: .env, required: false}] # Any other MORAY_* setting, and those of NCCL and the Hub.
  init: true
  restart: unless-stopped
  volumes:
    - models:/srv/moray/models
    - kernels:/srv/moray/.cache
    - ray-token:/srv/moray/.ray # The head makes the token, and the worker reads it.
    - ${CHECKPOINTS:-checkpoints}:/srv/moray/checkpoints:ro

services:
  # Ray's head and the coordinator, which needs a Ray node beside it. No rank runs here.
  head:
    <<: *node
    command:
      - sh
      - -c
      - moray node --head head:6379 --num-cpus 0 --num-gpus 0 & exec moray serve --ray-address head:6379
    pull_policy: never # The worker builds the image.
    environment:
      MORAY_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      MORAY_TENSOR_PARALLEL_SIZE: ${TP:-1}
      MORAY_DATA_PARALLEL_SIZE: ${REPLICAS:-1}
      MORAY_DEVICE: cuda
      MORAY_HOST: 0.0.0.0
      MORAY_PUBLISHED_HOST: ${BIND:-127.0.0.1}
      MORAY_PUBLISHED_GRPC_PORT: ${GRPC_PORT:-50051}
      MORAY_PORT: 8000
      MORAY_GRPC_PORT: 50051
      MORAY_API_KEY: ${MORAY_API_KEY:-}
      VLLM_API_KEY: ${VLLM_API_KEY:-}
      MORAY_ADMIN_KEY: ${MORAY_ADMIN_KEY:-}
      HF_TOKEN: ${HF_TOKEN:-}
    ports:
      - ${BIND:-127.0.0.1}:${HTTP_PORT:-8000}:8000
      - ${BIND:-127.0.0.1}:${GRPC_PORT:-50051}:50051
    shm_size: 256mb
    # So the head is stopped first, and drains while the worker still runs.
    depends_on: [worker]
    stop_grace_period: 45s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      timeout: 10s
      start_period: 60m # A first start downloads the model.

  worker:
    <<: *node
    build: {context: ., dockerfile: deploy/Dockerfile}
    command: [moray, node, "head:6379"]
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
    shm_size: 16gb # NCCL's buffers. Only what is used takes memory.
    ulimits: {memlock: -1}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    healthcheck:
      test: [CMD, pgrep, -x, raylet]
      interval: 10s
      timeout: 10s
      start_period: 2m

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # As a viewer. There is no administrator.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/moray.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
    volumes:
      - ./deploy/monitoring/datasource.yml:/etc/grafana/provisioning/datasources/moray.yml:ro
      - ./deploy/monitoring/dashboards.yml:/etc/grafana/provisioning/dashboards/moray.yml:ro
      - ./deploy/monitoring/dashboard.json:/etc/grafana/dashboards/moray.json:ro

volumes:
  models:
  kernels:
  ray-token:
  checkpoints:
  prometheus:
