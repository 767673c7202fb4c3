# sh docker/kubernetes/make-secrets.sh && kubectl apply -k docker/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: moesplit

resources:
  - namespace.yaml
  - expert.yaml
  - attention.yaml
  - gateway.yaml

# Set newName to where you have pushed the two images.
images:
  - name: moesplit
    newName: registry.example/moesplit

# Generated names change with their contents, so an edit here restarts the pods that use it.
configMapGenerator:
  - name: settings
    literals:
      - MODEL=ibm-granite/granite-3.1-1b-a400m-instruct
      - MOESPLIT_DRAIN_WAIT=100 # within terminationGracePeriodSeconds
      - MOESPLIT_TLS_CERT=/tls/tls.crt
      - MOESPLIT_TLS_KEY=/tls/tls.key
      - MOESPLIT_TLS_CA=/tls/ca.crt
      - MOESPLIT_TLS_CLIENT_CA=/tls/ca.crt
      - MOESPLIT_TLS_NAME=moesplit.internal # one name for all, since pods are reached by address

secretGenerator:
  - name: token
    envs: [secrets/token.env]
  - name: api-key
    envs: [secrets/api-key.env]
  - name: tls
    type: kubernetes.io/tls
    files: [secrets/tls.crt, secrets/tls.key, secrets/ca.crt]

patches:
  - path: every-pod.yaml
    target:
      kind: Deployment|StatefulSet
