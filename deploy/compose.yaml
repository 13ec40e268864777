# A hub and a worker. Set the two tokens, here or in a .env file beside this one, then: docker compose up --wait
name: envworker

services:
  hub:
    image: envworker
    build: ..
    pull_policy: never
    command: [hub, --listen, ":8470"]
    environment:
      ENVWORKER_API_TOKEN: ${ENVWORKER_API_TOKEN:?set it to the output of openssl rand -hex 32}
      ENVWORKER_LINK_TOKEN: ${ENVWORKER_LINK_TOKEN:?set it to the output of openssl rand -hex 32}
      ENVWORKER_ALLOW_PLAINTEXT: "true" # only this host's loopback and the worker reach the port
    ports: ["127.0.0.1:8470:8470"]
    user: "65534:65534"
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:8470/healthz"]
      interval: 5s

  worker:
    image: envworker
    pull_policy: never
    depends_on: [hub]
    privileged: true
    environment:
      ENVWORKER_LINK_URL: ws://hub:8470/v1/link
      ENVWORKER_LINK_TOKEN: ${ENVWORKER_LINK_TOKEN}
      ENVWORKER_ALLOW_PLAINTEXT: "true"
    volumes:
      - state:/var/lib/envworker
      - ./worker.yaml:/etc/envworker/config.yaml:ro
    stop_grace_period: 60s # the drain, and time to deliver the last results
    restart: unless-stopped
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:9470/readyz"]
      interval: 5s
      start_period: 10m

volumes:
  state:
