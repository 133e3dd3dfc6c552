# Watch EtcdRestores. Patching is for the finalizer that keeps an offer through a switch.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdrestores]
  verbs: [get, list, watch, patch]
# Take the store from the EtcdBackup that a restore names; see whether any holds more than a surviving member.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdbackups]
  verbs: [get, list]
# Write status, which also offers a seed to the cluster operator.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdrestores/status]
  verbs: [update]
# Follow the target's side of the restore.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdclusters]
  verbs: [get, list, watch]
# The pod of a drill or of a restore of keys; the progress of a seed.
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, create, delete]
# Read the Secrets that a restore names, and for a restore of keys the cluster's credentials.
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
  resourceNames: [etcd-restore-operator]
  verbs: [get, list, watch, patch]
