# An overlay adds serveConfigV2 and the workers' resources.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: specray
spec:
  # A change to rayClusterConfig starts a second cluster, so it needs twice the devices for a while.
  upgradeStrategy:
    type: NewCluster
  rayClusterDeletionDelaySeconds: 330  # the old cluster's last requests get drain_timeout_s
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0"  # the head holds the Gateway, and no model
        num-gpus: "0"  # a pod that asks for none may still see its node's
      template:
        metadata: &metadata
          labels:
            # Not app.kubernetes.io/name: the head's Service selects KubeRay's own value of that.
            app.kubernetes.io/part-of: specray
        spec:
          terminationGracePeriodSeconds: 330
          securityContext: &non-root
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            seccompProfile:
              type: RuntimeDefault
          containers:
            - name: ray-head
              image: specray
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                # Only ports named serve or serve-* reach the serve Service.
                - {name: serve, containerPort: 8000}
                - {name: serve-grpc, containerPort: 9000}
              env: &env
                - {name: SPECRAY_LOG_FILE, value: /proc/1/fd/1}  # for `kubectl logs`
                - name: SPECRAY_API_KEY
                  valueFrom:
                    secretKeyRef: {name: specray-keys, key: api-key}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: specray-keys, key: hf-token, optional: true}
                # A folder for each node: on NFS, nodes that compile the same kernel break each
                # other's open files.
                - name: NODE_NAME
                  valueFrom:
                    fieldRef: {fieldPath: spec.nodeName}
                - {name: TRITON_CACHE_DIR, value: /models/triton/$(NODE_NAME)}
              resources:
                requests: {cpu: "4", memory: 8Gi}
                limits: {memory: 8Gi}
              # Not /health: KubeRay deploys the application only once the head is ready.
              readinessProbe: &node-health
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
              livenessProbe: &alive
                <<: *node-health
                initialDelaySeconds: 30
                failureThreshold: 24
              lifecycle: &drain
                preStop:
                  exec:
                    command: [specray, drain]
              securityContext: *unprivileged
              volumeMounts: &mounts
                - {name: models, mountPath: /models}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes: &volumes
            - name: models
              persistentVolumeClaim: {claimName: specray-models}
            - name: shared-memory  # NCCL needs more than a container's 64 MB
              emptyDir: {medium: Memory}
    workerGroupSpecs:
      - groupName: replicas  # a pod has room for one whole replica, whose Router brings a proxy
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata: *metadata
          spec:
            terminationGracePeriodSeconds: 330
            securityContext: *non-root
            containers:
              - name: ray-worker
                image: specray
                ports:
                  - {name: serve, containerPort: 8000}
                  - {name: serve-grpc, containerPort: 9000}
                env: *env
                # KubeRay sends traffic to every ready worker, so ready must mean that it has a
                # proxy. A pod without a Router stays unready, but alive.
                readinessProbe:
                  httpGet: {path: /-/healthz, port: serve}
                  periodSeconds: 2
                  timeoutSeconds: 5
                  failureThreshold: 1
                livenessProbe: *alive
                lifecycle: *drain
                securityContext: *unprivileged
                volumeMounts: *mounts
            volumes: *volumes
