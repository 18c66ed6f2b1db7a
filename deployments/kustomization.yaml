# Lets the overlays under k8s/ read the Serve configs. The ConfigMap itself is never applied.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: serve-configs
    files: [cpu=cpu.yaml, gpu-shared=gpu-shared.yaml, gpu-70b=gpu-70b.yaml]
    options:
      disableNameSuffixHash: true
      annotations:
        config.kubernetes.io/local-config: "true"
