global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The alerts and the dashboard expect this name. Each replica is scraped by itself, and not through the balancer.
  - job_name: turnwire
    authorization:
      credentials_file: ../secrets/metrics_token
    dns_sd_configs:
      - { names: [turnwire], type: A, port: 7421 }
