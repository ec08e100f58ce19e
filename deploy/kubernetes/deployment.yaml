apiVersion: apps/v1
kind: Deployment
metadata:
  name: graphmill
spec:
  # An old pod leaves before its successor starts. Otherwise a cluster with no spare GPU could never schedule that.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: graphmill}
  template:
    metadata:
      labels: {app.kubernetes.io/name: graphmill}
    spec:
      # Kubernetes would describe the Service in GRAPHMILL_PORT, which is one of the server's own settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The pause before stopping, and then --drain-seconds.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: graphmill
          image: graphmill:gpu
          env:
            - {name: GRAPHMILL_KEYS, value: /etc/graphmill/keys}
            # Named, so that a pod without its card fails rather than serves from the CPU.
            - {name: GRAPHMILL_DEVICE, value: "cuda:0"}
            - {name: GRAPHMILL_GRPC_PORT, value: "8001"}
            - {name: GRAPHMILL_THREADS, value: "2"}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          resources:
            requests: {cpu: "2", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: "1"}
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Requests keep coming until every proxy has heard that the pod is leaving.
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /var/lib/graphmill}
            - {name: keys, mountPath: /etc/graphmill, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: store
          persistentVolumeClaim: {claimName: graphmill-store}
        - name: keys
          secret: {secretName: graphmill-keys}
        - name: scratch
          emptyDir: {}
