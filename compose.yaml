# UNTESTED: this has never been run, for want of a container engine. See docs/deploy.md.
# Put POSTGRES_PASSWORD (letters and digits), NETWORK and any other settings in .env.
x-lumen: &lumen
  build: .
  init: true
  restart: unless-stopped
  env_file: .env
  depends_on:
    postgres:
      condition: service_healthy

x-settings: &settings
  DATABASE_URL: postgresql://lumen:${POSTGRES_PASSWORD:?set it in .env}@postgres/lumen
  NETWORK: ${NETWORK:?set it in .env}
  LUMEN_HOME: /home/lumen/.lumen

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    shm_size: 1gb
    command: >-
      postgres -c shared_buffers=512MB -c max_wal_size=2GB -c wal_level=minimal -c max_wal_senders=0
      -c default_toast_compression=lz4 -c max_locks_per_transaction=512 -c max_connections=200
    environment:
      POSTGRES_USER: lumen
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: pg_isready -h 127.0.0.1 -U lumen
      interval: 2s
      retries: 300

  lumen:
    <<: *lumen
    environment:
      <<: *settings
      API_BIND_ADDR: 0.0.0.0:8080
      DAGSTER_BIND_ADDR: 0.0.0.0:3000
      API_ALLOWED_HOSTS: ${API_ALLOWED_HOSTS:-localhost}
      WORKER_RUNS: ${WORKER_RUNS:-2}
    # Dagster has no login, so neither port leaves this machine.
    ports:
      - 127.0.0.1:8080:8080
      - 127.0.0.1:3000:3000
    volumes:
      - home:/home/lumen/.lumen

  worker:
    <<: *lumen
    command: worker
    environment: *settings
    deploy:
      replicas: ${WORKER_RUNS:-2}

volumes:
  postgres:
  home:
