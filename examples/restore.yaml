# Replaces all the data of cluster.yaml with what backup.yaml stored.
apiVersion: etcd.database.coreos.com/v1beta2
kind: EtcdRestore
metadata:
  name: example
  namespace: quorate-demo
spec:
  etcdCluster:
    name: example
  backupStorageType: S3
  s3:
    path: backups/example.db
    awsSecret: store
    endpoint: http://store.quorate-demo.svc:9000
    forcePathStyle: true
