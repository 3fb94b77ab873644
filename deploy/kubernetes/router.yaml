# vllm-router, at http://octavo:8000 inside the cluster. See docs/scaling.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: octavo-router
spec:
  replicas: 1  # routers do not share what they know of the replicas' caches
  selector:
    matchLabels: {app: octavo-router}
  template:
    metadata:
      labels: {app: octavo-router}
    spec:
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: router
          image: octavo-router:0.1.0  # docker build -t octavo-router:0.1.0 -f deploy/router.Dockerfile deploy
          # Never give it --api-key: it would lend the key to clients that have none.
          args:
            - --worker-urls
            - http://octavo-0.octavo-replicas:8000
            - http://octavo-1.octavo-replicas:8000
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {cpu: "1", memory: 1Gi}
          startupProbe:  # it waits for a replica before it listens
            httpGet: {path: /liveness, port: http}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:  # its /health fails when any one replica does
            httpGet: {path: /readiness, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
          lifecycle:
            preStop:  # until the Service has stopped sending to it
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
# Whoever reaches the router can add and remove replicas, with no key. Let an Ingress pass only /v1/.
apiVersion: v1
kind: Service
metadata:
  name: octavo
spec:
  selector: {app: octavo-router}
  ports:
    - {name: http, port: 8000}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: octavo-router
spec:
  podSelector:
    matchLabels: {app: octavo-router}
  ingress:
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {octavo-client: "true"}
      ports:
        - port: http
