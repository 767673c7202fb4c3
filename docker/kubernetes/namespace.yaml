apiVersion: v1
kind: Namespace
metadata:
  name: moesplit
  labels:
    pod-security.kubernetes.io/enforce: restricted
