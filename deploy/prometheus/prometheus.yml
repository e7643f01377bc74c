global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: fuseline
    static_configs:
      - targets: ["fuseline:8000"]
    # With an inference key, /metrics needs it too:
    # authorization: {credentials_file: /etc/prometheus/infer-key}
