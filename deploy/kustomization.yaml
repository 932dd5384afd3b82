# kubectl apply -k deploy. docs/how-to/deploy.md says which Secrets to make first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - kubernetes/deployment.yaml
  - kubernetes/service.yaml
  - kubernetes/disruption-budget.yaml
# The ConfigMap's name changes with its content, so a new config rolls out like a new image.
configMapGenerator:
  - name: turnwire
    files: [config/turnwire.toml]
images:
  - name: turnwire
    newName: registry.example.com/turnwire
    newTag: 0.1.0
