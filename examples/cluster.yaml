# Three members, each with a volume of the default storage class, on different nodes where possible. Clients use the
# Service example-client. A NetworkPolicy admits only this namespace and the operators; spec.allowFrom adds others.
apiVersion: etcd.database.coreos.com/v1beta2
kind: EtcdCluster
metadata:
  name: example
  namespace: quorate-demo
spec:
  size: 3
