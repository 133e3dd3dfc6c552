# One backup of cluster.yaml to the store of store.yaml.
apiVersion: etcd.database.coreos.com/v1beta2
kind: EtcdBackup
metadata:
  name: example
  namespace: quorate-demo
spec:
  # The operator runs in another namespace, so the address names this one.
  etcdEndpoints: ["http://example-client.quorate-demo.svc:2379"]
  storageType: S3
  s3:
    path: backups/example.db # <bucket>/<key>
    awsSecret: store
    # For Amazon's own S3, leave out these two.
    endpoint: http://store.quorate-demo.svc:9000
    forcePathStyle: true
  # For a backup every hour, keeping a day's worth:
  # backupPolicy: {backupIntervalInSecond: 3600, maxBackups: 24}
