apiVersion: v1
kind: Service
metadata:
  name: graphmill
spec:
  selector: {app.kubernetes.io/name: graphmill}
  ports:
    - {name: http, port: 8000, targetPort: http}
