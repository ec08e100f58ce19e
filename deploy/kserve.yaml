apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: graphmill
spec:
  annotations:
    prometheus.kserve.io/path: /metrics
    prometheus.kserve.io/port: "8080"
  protocolVersions: [v2]
  supportedModelFormats:
    - {name: cntk, version: "2", autoSelect: true}
    - {name: graphmill, version: "1", autoSelect: true}
    - {name: onnx, version: "1", autoSelect: false}
    - {name: triton, version: "2", autoSelect: false}
    - {name: huggingface, version: "1", autoSelect: false}
  containers:
    - name: kserve-container
      image: graphmill:cpu
      # KServe adds a service's own arguments after these. The models of a repository keep their own names.
      command: [graphmill, serve]
      args: ["{{.Name}}=/mnt/models"]
      env:
        - {name: GRAPHMILL_PORT, value: "8080"}
        - {name: GRAPHMILL_STORE, value: /tmp/store}
        # With an oci:// URI, another container makes /mnt/models once its image has been pulled.
        - {name: GRAPHMILL_WAIT_SECONDS, value: "600"}
        # KServe's gateway decides who may ask.
        - {name: GRAPHMILL_ALLOW_ANONYMOUS, value: "1"}
        - {name: GRAPHMILL_INLINE_GRAPHS, value: "0"}
      ports:
        - {containerPort: 8080, protocol: TCP}
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
      startupProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        periodSeconds: 2
        failureThreshold: 150
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: 6
      resources:
        requests: {cpu: "2", memory: 4Gi}
        limits: {cpu: "2", memory: 4Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
