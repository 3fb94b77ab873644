FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/octavo \
    && /opt/octavo/bin/pip install --no-cache-dir --constraint deploy/constraints.txt .

FROM python:3.11-slim
RUN useradd --uid 1000 --create-home octavo && install -d -o octavo -g octavo /models
COPY --from=build /opt/octavo /opt/octavo
ENV PATH=/opt/octavo/bin:$PATH HF_HOME=/models OCTAVO_HOST=0.0.0.0 OCTAVO_PORT=8000
USER 1000
WORKDIR /models
VOLUME /models
EXPOSE 8000
# The first start downloads the model. http.client, unlike urllib, pays no heed to proxy variables.
HEALTHCHECK --start-period=10m --timeout=10s CMD ["python", "-c", "import http.client as h, os, ssl, sys; at = '127.0.0.1:' + os.environ['OCTAVO_PORT']; c = h.HTTPSConnection(at, timeout=8, context=ssl._create_unverified_context()) if os.environ.get('OCTAVO_SSL_CERTFILE') else h.HTTPConnection(at, timeout=8); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["octavo", "serve"]
