# Untested: this has never been applied to a cluster. Two replicas on a GPU each, with a Valkey that you run.
#   kubectl create secret generic hicache --from-literal=api-key=TENANT=KEY --from-literal=admin-key=KEY \
#     --from-literal=storage=file,valkeys://:PASSWORD@HOST:6379
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hicache
spec:
  replicas: 2
  selector:
    matchLabels: {app: hicache}
  template:
    metadata:
      labels: {app: hicache}
    spec:
      terminationGracePeriodSeconds: 90  # the pause below, the drain, and the last writes
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: hicache
          image: hicache  # built from deploy/Dockerfile, in your registry
          args: [Qwen/Qwen3-8B, --host-cache-size=64GB, --storage-size=200GB, --shutdown-timeout=60]
          env:
            - {name: HICACHE_API_KEY, valueFrom: {secretKeyRef: {name: hicache, key: api-key}}}
            - {name: HICACHE_ADMIN_KEY, valueFrom: {secretKeyRef: {name: hicache, key: admin-key}}}
            - {name: HICACHE_STORAGE, valueFrom: {secretKeyRef: {name: hicache, key: storage}}}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 96Gi, ephemeral-storage: 250Gi}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}  # until the service has stopped sending it requests
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: hicache
spec:
  selector: {app: hicache}
  ports:
    - {name: http, port: 8000, targetPort: http}
