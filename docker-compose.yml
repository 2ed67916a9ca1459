# The simulated shop on Apache Kafka and Redis:
#
#   docker compose up --build --scale worker=2
#   docker compose run traffic               # changes a price and sells an item out
#   docker compose --profile monitoring up   # with Prometheus on 127.0.0.1:9090
#
# From the host, Kafka is 127.0.0.1:9092 and Redis is 127.0.0.1:6379, which are rankstream's defaults.
name: rankstream

x-rankstream: &rankstream
  build: .
  init: true
  environment:
    RANKSTREAM_BROKERS: kafka:19092
    RANKSTREAM_REDIS: redis://redis:6379
    RANKSTREAM_PACKAGES: /var/lib/rankstream
    DATA: /var/lib/rankstream-data
    SQLITE_TMPDIR: /var/lib/rankstream-join
  volumes:
    - packages:/var/lib/rankstream
    - data:/var/lib/rankstream-data
    - join:/var/lib/rankstream-join

services:
  kafka:
    image: apache/kafka:4.1.2
    restart: unless-stopped
    ports:
      - 127.0.0.1:9092:9092
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:19093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: HOST://0.0.0.0:9092,INTERNAL://0.0.0.0:19092,CONTROLLER://127.0.0.1:19093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/19092"]
      interval: 3s
      retries: 40

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --dir, /data, --port, "6379"]
    ports:
      - 127.0.0.1:6379:6379
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "6379", ping]
      interval: 3s
      retries: 40

  train:
    <<: *rankstream
    command:
      - sh
      - -ec
      - |
        rankstream status --json | grep -q '"version":"live-1","parameters":"' && exit  # A restart keeps what was learnt.
        work=$$(mktemp -d)
        rankstream simulate "$$work"
        rankstream train examples/shop/live.py --data "$$work" -o "$$work/shop.zip"
        mkdir -p "$$DATA" && cp -R "$$work/tables" "$$DATA"
        rankstream table load offers "$$work/tables/offers.parquet"
        rankstream publish "$$work/shop.zip"
    depends_on:
      kafka: { condition: service_healthy }
      redis: { condition: service_healthy }

  worker:
    <<: *rankstream
    restart: unless-stopped
    # The port is open to the other containers, and is not published.
    command: [rankstream, serve, examples/shop/live.py, --processes, "2", --http, "0.0.0.0:8080"]
    stop_grace_period: 30s
    depends_on:
      train: { condition: service_completed_successfully }
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/readyz')"]
      interval: 5s
      start_period: 60s

  traffic:
    <<: *rankstream
    profiles: [traffic]
    # Under a steady load, one item's price changes and another sells out, with no publish.
    command:
      - sh
      - -ec
      - |
        work=$$(mktemp -d)
        rankstream simulate "$$work" --examples 1
        rankstream load "$$work/requests.jsonl" --rate 20 --duration 5 &
        printf 'id,price,units\nsku-000001,9.99,10\nsku-000002,25,0\n' > "$$work/changes.csv"
        rankstream table load offers "$$work/changes.csv"
        wait $$!
        rankstream table list
    # It depends on no service, since `run` would scale that back to one container.

  collect:
    <<: *rankstream
    restart: unless-stopped
    command: [sh, -c, 'exec rankstream collect --data "$$DATA" --window 10m --every 1m']
    depends_on:
      worker: { condition: service_healthy }

  retrain:
    <<: *rankstream
    restart: unless-stopped
    # A run that has too little data, or fails the gate, changes nothing.
    command:
      - sh
      - -c
      - while :; do rankstream retrain examples/shop/live.py --data "$$DATA" --train 30d; sleep 3600; done
    depends_on:
      collect: { condition: service_started }

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    restart: unless-stopped
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy:/etc/prometheus:ro
      - prometheus:/prometheus

volumes:
  prometheus:
  kafka:
  redis:
  packages:
  data:
  join:
