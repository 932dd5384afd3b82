apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: turnwire
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: turnwire }
