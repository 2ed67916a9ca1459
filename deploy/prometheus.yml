global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: rankstream
    # Compose gives the service's name one address for each worker.
    dns_sd_configs:
      - names: [worker]
        type: A
        port: 8080
