# sendledger beside n8n. docs/container.md has the steps:
#
#   docker compose run --rm sendledger init
#   docker compose up -d
#   docker compose exec sendledger sendledger connect n8n
name: sendledger

services:
  sendledger:
    build:
      context: .
      dockerfile: Containerfile
    hostname: sendledger # which `connect` prints, and by which n8n reaches it
    restart: unless-stopped
    stop_grace_period: 60s # more than stop_seconds, so that the attempts under way get their replies
    volumes:
      - sendledger:/data
    ports:
      - 127.0.0.1:8025:8025 # the operator's page
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true

  # Puts the Sendledger node in n8n's volume, and exits.
  install-node:
    build:
      context: .
      dockerfile: n8n/Containerfile
    network_mode: none
    volumes:
      - n8n:/home/node/.n8n

  n8n:
    image: n8nio/n8n:2.41.1
    restart: unless-stopped
    environment: # so that n8n saves a trigger's place and its execution together, and a crash loses no outcome
      N8N_SCHEDULER_ENABLED: "true"
      N8N_SCHEDULER_POLL_TRIGGERS_ENABLED: "true"
      N8N_POLLER_DURABLE_CURSORS_ENABLED: "true"
    depends_on:
      install-node:
        condition: service_completed_successfully
    volumes:
      - n8n:/home/node/.n8n
    ports:
      - 127.0.0.1:5678:5678

volumes:
  sendledger:
  n8n:
