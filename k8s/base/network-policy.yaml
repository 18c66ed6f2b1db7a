apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: specray
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: specray
  policyTypes: [Ingress]
  ingress:
    - ports:  # anyone, at the serving ports
        - port: 8000
        - port: 9000
    - from:  # Ray, NCCL and the step channels, among the cluster's own pods
        - podSelector:
            matchLabels:
              app.kubernetes.io/part-of: specray
    - from:  # the operator, which deploys through Ray's API server
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              app.kubernetes.io/component: kuberay-operator
      ports:
        - port: 8265
