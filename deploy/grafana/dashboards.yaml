apiVersion: 1
providers:
  - name: turnwire
    options: { path: /etc/grafana/dashboards }
