# A sample API behind two instances that share Redis and follow its database.
# From this directory: docker compose up --build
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
    DATABASE_URL: postgres://seawall:sample@postgres/postgres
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

  app:
    image: node:22-alpine
    user: node
    init: true
    working_dir: /home/node
    volumes: ["./app.mjs:/home/node/app.mjs:ro"]
    environment:
      DATABASE_URL: postgres://postgres:sample@postgres/postgres
    command: [sh, -c, "npm install --silent pg@8 && exec node app.mjs"]
    depends_on:
      postgres: { condition: service_healthy }
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/shops/1"]
      interval: 2s
      start_period: 2m

  # It publishes no port, which is all that makes its sample passwords safe.
  postgres:
    image: postgres:18-alpine
    command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=1GB]
    volumes: ["./shops.sql:/docker-entrypoint-initdb.d/shops.sql:ro"]
    environment:
      POSTGRES_PASSWORD: sample
    healthcheck:
      # Over TCP, since the server that runs shops.sql listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 2s
      start_period: 1m

  redis:
    image: redis:7-alpine
    command: [redis-server, --save, "", --maxmemory, 128mb, --maxmemory-policy, volatile-lru]
