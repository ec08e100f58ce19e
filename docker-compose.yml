# docker compose up                                      the CPU, on port 8000, and gRPC on 9000
# docker compose --profile gpu up gpu                    every GPU, on port 8001, and gRPC on 9001
# docker compose --profile scale up proxy prometheus     replicas on port 8080, and Prometheus on 9090
# docker compose --profile s3 up s3-replica              two replicas with their store in S3, on ports 8010 and 8011
#
# There are no keys, so every port is on loopback. See docs/deployment.md before you publish one further.
name: graphmill

x-server: &server
  build: {context: ., target: cpu}
  command: [serve, /examples/affine.json]
  environment:
    GRAPHMILL_ALLOW_ANONYMOUS: "1"
    GRAPHMILL_GRPC_PORT: "8001"
  volumes:
    - store:/var/lib/graphmill
    - ./examples:/examples:ro
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  # Longer than --drain-seconds.
  stop_grace_period: 40s

# SeaweedFS publishes no port, so only these containers can use this key.
x-s3-key: &s3-key
  AWS_ACCESS_KEY_ID: graphmill
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:-only-for-trying}

services:
  cpu:
    <<: *server
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:9000:8001"]

  gpu:
    <<: *server
    profiles: [gpu]
    build: {context: ., target: gpu}
    ports: ["127.0.0.1:8001:8000", "127.0.0.1:9001:8001"]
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

  s3-replica:
    <<: *server
    profiles: [s3]
    depends_on:
      s3-bucket: {condition: service_completed_successfully}
    environment:
      <<: *s3-key
      AWS_ENDPOINT_URL: http://s3:8333
      AWS_EC2_METADATA_DISABLED: "true"
      GRAPHMILL_ALLOW_ANONYMOUS: "1"
      GRAPHMILL_STORE: s3://models/graphmill
      GRAPHMILL_STORE_CACHE: /var/lib/graphmill
    volumes: ["./examples:/examples:ro"]
    ports: ["127.0.0.1:8010-8011:8000"]
    deploy:
      replicas: 2

  s3:
    profiles: [s3]
    image: chrislusf/seaweedfs:4.18
    entrypoint: [weed, server, -s3, -dir=/data, -ip=s3, -master.telemetry=false]
    command: [-master.volumeSizeLimitMB=1024, -volume.max=0]
    environment: *s3-key
    volumes: ["s3:/data"]
    restart: unless-stopped

  s3-bucket:
    profiles: [s3]
    image: chrislusf/seaweedfs:4.18
    depends_on: [s3]
    entrypoint: [sh, -c]
    # It asks again until the server is up, and passes at once if the bucket is there already.
    command:
      - |
        ask() { echo "$$1" | weed shell -master=s3:9333 -filer=s3:8888; }
        until ask s3.bucket.list | grep -q models; do ask "s3.bucket.create -name models"; sleep 1; done

volumes:
  s3:
  store:
