apiVersion: apps/v1
kind: Deployment
metadata:
  name: graphmill
spec:
  template:
    spec:
      containers:
        - name: graphmill
          env:
            # Your bucket, which must exist.
            - {name: GRAPHMILL_STORE, value: "s3://models/graphmill"}
            - {name: GRAPHMILL_STORE_CACHE, value: /var/lib/graphmill}
          # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION, and for another S3 than Amazon's AWS_ENDPOINT_URL.
          envFrom:
            - secretRef: {name: graphmill-s3}
      volumes:
        # It holds only copies, and outlasts a restart of the container.
        - name: store
          persistentVolumeClaim: null
          emptyDir: {}
