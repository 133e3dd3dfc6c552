# Watch EtcdBackups. The only patch removes the finalizer that coreos/etcd-operator put on schedules.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdbackups]
  verbs: [get, list, watch, patch]
# Write status, which also records a schedule's last slot.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdbackups/status]
  verbs: [update]
# Keep the snapshots that restores use.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdrestores]
  verbs: [list]
# Find a named cluster's members, avoid one that is being defragmented, and recognise another namespace's cluster.
# Watch for one that hibernates, or wants a backup before an upgrade.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdclusters]
  verbs: [get, list, watch]
# The store credentials, client certificate and password that a backup names, one at a time.
- apiGroups: [""]
  resources: [secrets]
  verbs: [get]
# See whether the install that an object's status names still exists.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get]
# Record events.
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create]
# The lock of coreos/etcd-operator: wait while the old operator renews it, then hold it.
- apiGroups: [""]
  resources: [endpoints]
  resourceNames: [etcd-backup-operator]
  verbs: [get, list, watch, patch]
