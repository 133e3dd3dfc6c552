# One backup of cluster.yaml to the store of store.yaml.
apiVersion: etcd.database.coreos.com/v1beta2
kind: EtcdBackup
metadata:
  name: example
  namespace: quorate-demo
spec:
  etcdCluster:
    name: example
  storageType: S3
  s3:
    path: backups/example.db # <bucket>/<key>
    awsSecret: store
    # For Amazon's own S3, leave out these two.
    endpoint: http://store.quorate-demo.svc:9000
    forcePathStyle: true
  # For a snapshot every hour, and every change in between:
  # backupPolicy:
  #   schedule: "@hourly"
  #   retention: {hourly: 24, daily: 7, weekly: 4, monthly: 12}
  #   continuous: true
