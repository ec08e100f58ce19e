# The storage class needs atomic renames and file locks, as NFS 4 and CephFS have. A mounted bucket has neither.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: graphmill-store
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
