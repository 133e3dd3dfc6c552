apiVersion: v2
name: etcd-cluster
description: One etcd cluster with its backups, for Quorate's operators to run
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [etcd, quorate]
