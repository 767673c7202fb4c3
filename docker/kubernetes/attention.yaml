apiVersion: apps/v1
kind: Deployment
metadata:
  name: attention
spec:
  replicas: 1
  strategy: {type: Recreate} # a second pod would wait for the GPU and the volume
  progressDeadlineSeconds: 21600
  selector:
    matchLabels: {app: attention}
  template:
    metadata:
      labels: {app: attention}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: moesplit
          image: moesplit:cuda
          args: [attention, $(MODEL), --listen, "0.0.0.0:50051", --experts, "expert:50052"]
          env:
            - {name: MOESPLIT_DEVICE, value: "cuda:0"} # so that a missing GPU is an error
            - {name: MOESPLIT_REPLICAS, value: "2"}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9090}
          resources:
            limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
          # /health also fails while expert nodes are missing, which no restart here would mend.
          startupProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 4320
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 12
          volumeMounts:
            - {name: model, mountPath: /data}
      volumes:
        - name: model
          persistentVolumeClaim: {claimName: model-attention}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: model-attention
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: attention
spec:
  selector: {app: attention}
  ports:
    - {name: grpc, port: 50051}
---
# For the nodes to fetch from. It cannot wait for attention to be ready, since that waits for them.
apiVersion: v1
kind: Service
metadata:
  name: source
spec:
  publishNotReadyAddresses: true
  selector: {app: attention}
  ports:
    - {name: grpc, port: 50051}
