apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: expert
spec:
  # The autoscaler owns `replicas`. Placement goes by host names, which a restart here keeps.
  serviceName: expert
  podManagementPolicy: Parallel
  minReadySeconds: 60 # a node is ready before it is warm, and DNS may take 30 s to list it
  selector:
    matchLabels: {app: expert}
  template:
    metadata:
      labels: {app: expert}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: expert}
      containers:
        - name: moesplit
          image: moesplit:cpu
          args:
            - expert
            - --from=source:50051
            - --listen=0.0.0.0:50052
            - --stream-listen=0.0.0.0:50053
          ports:
            - {name: grpc, containerPort: 50052}
            - {name: stream, containerPort: 50053}
            - {name: metrics, containerPort: 9090}
          # The node takes its threads and its memory budget from these limits.
          resources:
            limits: {cpu: "4", memory: 8Gi}
          # At first nothing listens until attention has the model, for which this allows six hours.
          startupProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 4320
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          # /health also fails while it cannot fetch, which no restart here would mend.
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 12
          volumeMounts:
            - {name: experts, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: experts
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
# Headless, so that its name gives the address of every ready node.
apiVersion: v1
kind: Service
metadata:
  name: expert
spec:
  clusterIP: None
  selector: {app: expert}
  ports:
    - {name: grpc, port: 50052}
    - {name: stream, port: 50053}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: expert
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: expert}
---
# On busy time, since a node spins while it waits, and so its CPU use says little.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: expert
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: expert}
  minReplicas: 3 # enough to hold the model with one node gone
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: moesplit_expert_busy} # the rate of moesplit_expert_busy_seconds_total
        target: {type: AverageValue, averageValue: 600m}
  # Each change moves experts, so one node at a time.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 120
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 600}]
