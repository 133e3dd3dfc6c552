apiVersion: v2
name: restore-operator
description: Restores etcd clusters from backups (EtcdRestore)
type: application
version: 0.1.0
appVersion: 0.1.0
# The CRDs use optionalOldSelf, and rely on validation ratcheting.
kubeVersion: ">=1.30.0-0"
keywords: [etcd, operator, quorate]
annotations:
  # The templates go by this, since an alias in a parent chart replaces the name.
  operator: restore-operator
