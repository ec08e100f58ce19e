apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [store.yaml, deployment.yaml, service.yaml, autoscaler.yaml]
images:
  # Where you pushed the gpu target.
  - {name: graphmill, newName: graphmill, newTag: gpu}
