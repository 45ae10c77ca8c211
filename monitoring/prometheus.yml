# Scrapes one target on this machine, and evaluates Kantele's alerts. See docs/monitoring.md.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alert KanteleDown knows targets by this name.
  - job_name: kantele
    static_configs:
      - targets: ["127.0.0.1:9001"]
