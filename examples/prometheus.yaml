# Jobs for a plain Prometheus: the operators, with monitoring.scrapeAnnotations, and the etcd members.
scrape_configs:
  - job_name: annotated-pods
    honor_labels: true
    kubernetes_sd_configs: [{role: pod}]
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_annotation_prometheus_io_scrape], action: keep, regex: "true"}
      - {source_labels: [__meta_kubernetes_pod_container_port_name], action: keep, regex: metrics}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
  - job_name: etcd-members
    kubernetes_sd_configs: [{role: pod, selectors: [{role: pod, label: "app=etcd,etcd_cluster"}]}]
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], action: keep, regex: metrics}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
      - {source_labels: [__meta_kubernetes_pod_label_etcd_cluster], target_label: etcd_cluster}
