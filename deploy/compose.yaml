# Two replicas behind vllm-router. See docs/scaling.md.
#   OCTAVO_API_KEY=KEY docker compose -f deploy/compose.yaml up --build
name: octavo

x-replica: &replica
  build: ..
  entrypoint: [sh, -c, 'OCTAVO_API_KEY="$$(cat /run/secrets/api_key)" exec octavo serve']
  environment:
    OCTAVO_MODEL: ${OCTAVO_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    OCTAVO_DRAIN_SECONDS: "25"
  secrets: [api_key]
  volumes: [models:/models]
  cpus: ${REPLICA_CPUS:-2}  # whole cores, which set the number of threads
  mem_limit: ${REPLICA_MEMORY:-4g}  # which sets the size of the KV cache
  stop_grace_period: 40s  # 5 s of notice to the router, the drain, and 10 s to spare
  restart: unless-stopped

services:
  # Each replica has a name of its own, since the router must tell them apart. The image has the health check.
  replica-0: *replica
  replica-1: *replica

  router:
    build:
      context: .
      dockerfile: router.Dockerfile
    command: [--worker-urls, "http://replica-0:8000", "http://replica-1:8000"]
    depends_on:
      replica-0: {condition: service_healthy}
      replica-1: {condition: service_healthy}
    # Only for this machine: whoever reaches the router can add and remove replicas, with no key.
    ports: ["127.0.0.1:8000:8000"]
    cpus: 1
    mem_limit: 1g
    stop_grace_period: 40s
    restart: unless-stopped

secrets:
  api_key:
    environment: OCTAVO_API_KEY

volumes:
  models:
