apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app: gateway}
  template:
    metadata:
      labels: {app: gateway}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      containers:
        - name: moesplit
          image: moesplit:cpu
          args: [gateway, --attention, "attention:50051"]
          env:
            - name: MOESPLIT_API_KEY
              valueFrom:
                secretKeyRef: {name: api-key, key: MOESPLIT_API_KEY}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 500m}
            limits: {memory: 1Gi}
          # Not /health: while attention is away, clients should get the 503 that says why.
          readinessProbe:
            httpGet: {path: /metrics, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /metrics, port: http}
            timeoutSeconds: 5
            failureThreshold: 12
          # A draining gateway refuses new requests, so the Service first gets time to drop it.
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app: gateway}
  ports:
    - {name: http, port: 8000}
