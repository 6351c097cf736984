# Kafka, an S3 server and every service, replaying the example recording. No cluster is accessed.
#   docker compose up --build        then open http://127.0.0.1:8080
# To watch a cluster of your own, see deploy/compose.cluster.yml.
name: trimtab

# Only this file's private network reaches the store.
x-store-keys: &store-keys
  AWS_ACCESS_KEY_ID: trimtab
  AWS_SECRET_ACCESS_KEY: local-only

x-environment: &environment
  TRIMTAB_KAFKA: kafka:9092
  TRIMTAB_LISTEN: 0.0.0.0:8080
  TRIMTAB_RECORDING: /recording.jsonl.gz

x-service: &service
  build: {context: ., dockerfile: deploy/Dockerfile}
  environment: *environment
  volumes: ["./examples/zone-outage.jsonl.gz:/recording.jsonl.gz:ro"]
  depends_on:
    kafka: {condition: service_healthy}
    s3: {condition: service_healthy}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/readyz')"]
    start_period: 2m
  restart: on-failure
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  watcher: {<<: *service, command: [run, watcher]}
  recommender:
    <<: *service
    command: [run, recommender]
    environment:
      <<: [*environment, *store-keys]
      TRIMTAB_STORE: s3://trimtab
      AWS_ENDPOINT_URL: http://s3:8333
      AWS_ALLOW_HTTP: "true"
  updater: {<<: *service, command: [run, updater]}
  topology: {<<: *service, command: [run, topology]}
  evictor: {<<: *service, command: [run, evictor]}
  admission: {<<: *service, command: [run, admission]}
  reporter: {<<: *service, command: [run, reporter]}
  console: {<<: *service, command: [run, console], ports: ["127.0.0.1:8080:8080"]}

  kafka:
    image: apache/kafka:4.1.1
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-cluster.sh, cluster-id, --bootstrap-server, "localhost:9092"]
      start_period: 1m

  s3:
    image: chrislusf/seaweedfs:4.18
    command: [server, -s3, -ip=s3, -ip.bind=0.0.0.0, -master.peers=none, -master.telemetry=false, -master.volumeSizeLimitMB=64]
    environment: *store-keys
    volumes: ["s3:/data"]
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=-, "http://127.0.0.1:8333/healthz"]
      start_period: 1m

volumes:
  kafka:
  s3:
