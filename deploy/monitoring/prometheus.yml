global:
  scrape_interval: 5s
scrape_configs:
  - job_name: moray
    static_configs:
      - targets: ["head:8000"]
