# For the charts' journeys: each value that all three have and that is off or empty by default.
replicas: 2
imagePullSecrets: [{name: registry}]
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{key: dedicated, operator: Exists}]
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: NotIn, values: [n3]}]}]
topologySpreadConstraints: [{maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: ScheduleAnyway}]
priorityClassName: system-cluster-critical
commonLabels: {team: storage, tier: "1"}
podLabels: {tier: "2"}
podAnnotations: {example.com/note: pod}
serviceAccount:
  annotations: {example.com/note: account}
extraEnv: [{name: RUST_LOG, value: info}]
networkPolicy:
  enabled: true
  metricsFrom: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
  egress: [{ports: [{port: 443}]}]
monitoring:
  scrapeAnnotations: true
  podMonitor: {enabled: true, labels: {release: prometheus}}
  alerts:
    enabled: true
    labels: {release: prometheus}
    ruleLabels: {route: pager}
    runbookUrl: https://wiki.example/etcd
    overrides:
      QuorateOperatorDown: {for: 7m, severity: page}
      QuorateReconcileFailing: {enabled: false}
