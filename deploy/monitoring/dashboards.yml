apiVersion: 1
providers:
  - {name: moray, type: file, options: {path: /etc/grafana/dashboards}}
