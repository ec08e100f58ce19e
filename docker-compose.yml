# docker compose up                                      the CPU, on port 8000
# docker compose --profile gpu up gpu                    every GPU, on port 8001
# docker compose --profile scale up proxy prometheus     replicas on port 8080, and Prometheus on 9090
#
# There are no keys, so every port is on loopback. See docs/deployment.md before you publish one further.
name: graphmill

x-server: &server
  build: {context: ., target: cpu}
  command: [serve, /examples/affine.json]
  environment:
    GRAPHMILL_ALLOW_ANONYMOUS: "1"
  volumes:
    - store:/var/lib/graphmill
    - ./examples:/examples:ro
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  # Longer than --drain-seconds.
  stop_grace_period: 40s

services:
  cpu:
    <<: *server
    ports: ["127.0.0.1:8000:8000"]

  gpu:
    <<: *server
    profiles: [gpu]
    build: {context: ., target: gpu}
    ports: ["127.0.0.1:8001:8000"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  replica:
    <<: *server
    profiles: [scale]
    deploy:
      replicas: ${REPLICAS:-2}

  proxy:
    profiles: [scale]
    image: nginx:1.28-alpine
    depends_on:
      replica: {condition: service_healthy, restart: true}
    volumes: ["./deploy/nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    ports: ["127.0.0.1:8080:8080"]
    restart: unless-stopped

  prometheus:
    profiles: [scale]
    image: prom/prometheus:v3.5.0
    volumes: ["./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro"]
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

volumes:
  store:
