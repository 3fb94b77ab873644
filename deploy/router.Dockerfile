FROM python:3.11-slim
RUN pip install --no-cache-dir vllm-router==0.1.17
USER 1000
EXPOSE 8000
HEALTHCHECK --start-period=10m --timeout=10s CMD ["python", "-c", "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1:8000', timeout=8); c.request('GET', '/readiness'); sys.exit(c.getresponse().status != 200)"]
# A stopping replica fails /health for 5 s before it closes its port. The router's default is a check a minute.
# Chats that share a system prompt all go to one replica until it leads by the threshold, by default 64.
ENTRYPOINT ["vllm-router", "--host=0.0.0.0", "--port=8000", "--policy=cache_aware", \
    "--worker-startup-check-interval=1", "--health-check-interval-secs=1", "--health-check-timeout-secs=3", \
    "--health-failure-threshold=1", "--balance-abs-threshold=4", "--max-payload-size=16777216"]
