apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: specray
spec:
  selector:
    matchLabels:
      app.kubernetes.io/part-of: specray
      ray.io/node-type: head  # its page has all replicas, so other pods' would count them twice
  podMetricsEndpoints:
    - port: serve
      path: /metrics
