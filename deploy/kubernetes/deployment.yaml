apiVersion: apps/v1
kind: Deployment
metadata:
  name: turnwire
  labels: { app.kubernetes.io/name: turnwire }
spec:
  replicas: 2
  selector:
    matchLabels: { app.kubernetes.io/name: turnwire }
  strategy:
    type: RollingUpdate
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: turnwire }
    spec:
      # The sleep before SIGTERM, then the config's timeouts.drain, then time to flush telemetry.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      # They would set TURNWIRE_ variables, after the Service's name.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: turnwire }
      containers:
        - name: turnwire
          image: turnwire:0.1.0
          ports:
            - { name: grpc, containerPort: 7420 }
            - { name: http, containerPort: 7421 }
          envFrom:
            - secretRef: { name: turnwire-provider-keys, optional: true }
          # The ports open only once the database is migrated.
          startupProbe:
            httpGet: { path: /livez, port: http }
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          # It does not depend on the database, whose outage a restart would not mend.
          livenessProbe:
            httpGet: { path: /livez, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Balancers stop sending new calls before the drain begins to refuse them.
            preStop:
              sleep: { seconds: 5 }
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/turnwire/config, readOnly: true }
            - { name: secrets, mountPath: /etc/turnwire/secrets, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: config
          configMap: { name: turnwire }
        - name: secrets
          secret: { secretName: turnwire }
        - name: tmp
          emptyDir: {}
