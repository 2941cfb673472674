apiVersion: 1
providers:
  - name: paged
    type: file
    options: { path: /etc/grafana/dashboards }
