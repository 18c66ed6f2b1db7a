apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
images:
  - name: specray
    newName: specray  # where you pushed the image of cluster/Dockerfile
    newTag: 0.1.0
replacements:
  - source: {kind: ConfigMap, name: serve-configs, fieldPath: data.gpu-shared}
    targets:
      - select: {kind: RayService}
        fieldPaths: [spec.serveConfigV2]
        options: {create: true}
patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: {cpu: "6", memory: 32Gi, nvidia.com/gpu: "1"}
          limits: {cpu: "6", memory: 32Gi, nvidia.com/gpu: "1"}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      # A second group, started only for drafters with a GPU of their own. Its label keeps ranks away.
      - op: copy
        from: /spec/rayClusterConfig/workerGroupSpecs/0
        path: /spec/rayClusterConfig/workerGroupSpecs/1
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/1/groupName, value: drafters}
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/1/replicas, value: 0}
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/1/minReplicas, value: 0}
      - {op: add, path: /spec/rayClusterConfig/workerGroupSpecs/1/labels, value: {specray/role: draft}}
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/resources
        value:
          requests: {cpu: "3", memory: 12Gi, nvidia.com/gpu: "1"}
          limits: {cpu: "3", memory: 12Gi, nvidia.com/gpu: "1"}
