# Each replica counts for itself, so they are scraped one by one and not through the proxy.
global:
  scrape_interval: 10s
scrape_configs:
  - job_name: graphmill
    dns_sd_configs:
      - {names: [replica], type: A, port: 8000, refresh_interval: 10s}
