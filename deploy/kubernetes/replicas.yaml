# The replicas. Each has a name of its own, which router.yaml lists. See docs/scaling.md.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: octavo
spec:
  serviceName: octavo-replicas
  replicas: 2
  podManagementPolicy: Parallel
  minReadySeconds: 45  # for DNS caches to expire, so that the router has one back before an update stops the next
  selector:
    matchLabels: {app: octavo-replica}
  template:
    metadata:
      labels: {app: octavo-replica}
    spec:
      terminationGracePeriodSeconds: 40  # 5 s of notice to the router, the drain, and 10 s to spare
      enableServiceLinks: false  # or the Service named octavo would set OCTAVO_PORT to a URL
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: octavo-replica}
      containers:
        - name: octavo
          image: octavo:0.1.0  # docker build -t octavo:0.1.0 .
          args: [HuggingFaceTB/SmolLM2-135M-Instruct, --drain-seconds=25, --log-format=json]
          env:
            - name: OCTAVO_API_KEY
              valueFrom:
                secretKeyRef: {name: octavo, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:  # The limits set the number of threads and the size of the KV cache. Give whole cores.
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          startupProbe:  # the first start downloads the model
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
  volumeClaimTemplates:
    - metadata:
        name: models
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: octavo-replicas
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # a name must still resolve while its replica gives notice
  selector: {app: octavo-replica}
  ports:
    - {name: http, port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: octavo-replicas
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: octavo-replica}
