apiVersion: v1
kind: Service
metadata:
  name: turnwire
  labels: { app.kubernetes.io/name: turnwire }
spec:
  selector: { app.kubernetes.io/name: turnwire }
  ports:
    - { name: grpc, port: 7420, targetPort: grpc, appProtocol: kubernetes.io/h2c }
    - { name: http, port: 7421, targetPort: http, appProtocol: http }
