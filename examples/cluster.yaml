# Three members, each with a volume of the default storage class. Clients use the Service example-client.
apiVersion: etcd.database.coreos.com/v1beta2
kind: EtcdCluster
metadata:
  name: example
  namespace: quorate-demo
spec:
  size: 3
  version: 3.5.30
  pod:
    persistentVolumeClaimSpec:
      accessModes: [ReadWriteOnce]
      resources:
        requests: {storage: 1Gi}
