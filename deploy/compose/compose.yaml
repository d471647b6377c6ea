# A sample API behind two instances that share Redis. From this directory: docker compose up --build
name: seawall

x-seawall: &seawall
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
  # The directory, not the file: a mounted file stays the old one when an editor replaces it.
  volumes: ["./config:/etc/seawall:ro"]
  environment:
    UPSTREAM_URL: http://app:3000
    REDIS_URL: redis://redis:6379
    ADMIN_TOKEN: ${ADMIN_TOKEN:?choose a token for the admin listeners}
  depends_on:
    app: { condition: service_healthy }
    redis: { condition: service_started }
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  mem_limit: 256m
  stop_grace_period: 2m

services:
  seawall-1:
    <<: *seawall
    ports: ["127.0.0.1:8081:8080", "127.0.0.1:9901:9901"]

  seawall-2:
    <<: *seawall
    ports: ["127.0.0.1:8082:8080", "127.0.0.1:9902:9901"]

  # json-server, slowed to 300 ms. It writes to its file, so it gets a copy.
  app:
    image: node:22-alpine
    user: node
    init: true
    volumes: ["./shops.json:/shops.json:ro"]
    command:
      - sh
      - -c
      - cat /shops.json > /tmp/db.json && exec npx --yes json-server@0.17.4 --host 0.0.0.0 --delay 300 /tmp/db.json
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/shops/1"]
      interval: 2s
      start_period: 2m

  redis:
    image: redis:7-alpine
    command: [redis-server, --save, "", --maxmemory, 128mb, --maxmemory-policy, volatile-lru]
