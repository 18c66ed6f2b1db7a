apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: specray-models
spec:
  accessModes: [ReadWriteMany]  # all pods share one download
  resources:
    requests:
      storage: 200Gi
