apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: graphmill
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: graphmill}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    # One worker decodes on one core, which is half of what the pod requests.
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 40}
    # A busy GPU shows in the queue. This needs a metrics adapter: while there is none, the count never falls.
    - type: Pods
      pods:
        metric: {name: graphmill_device_queued_requests}
        target: {type: AverageValue, averageValue: "8"}
