# The daemon on the CPU, with Prometheus and Grafana. All three listen on this machine only.
#   docker compose -f deploy/compose.yaml up
#   PAGED_MODEL=Qwen/Qwen3-8B docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up
name: paged

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  paged:
    <<: *confined
    image: paged:cpu
    pull_policy: build
    build: { context: .., dockerfile: deploy/Dockerfile, target: cpu }
    environment:
      PAGED_MODEL: ${PAGED_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      PAGED_API_KEY: ${PAGED_API_KEY:-}
      PAGED_LOG_FORMAT: json
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["127.0.0.1:8000:8000"]
    read_only: true
    volumes: ["models:/data"]
    # Longer than --shutdown-timeout.
    stop_grace_period: 40s

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    environment:
      # Anyone may look. Changing something takes Grafana's own first login.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/paged.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]

volumes:
  models:
  prometheus:
  grafana:
