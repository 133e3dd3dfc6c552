# Like a network disk: any node can use it, and it can grow, up to 64Gi.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: standard
  annotations: {storageclass.kubernetes.io/is-default-class: "true"}
provisioner: quorate.test/loop
allowVolumeExpansion: true
---
# Like a node's own disk: tied to the node of its first pod, and of a fixed size.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: local
provisioner: quorate.test/loop
volumeBindingMode: WaitForFirstConsumer
