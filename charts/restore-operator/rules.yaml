# Watch EtcdRestores. Patching is for the finalizer that keeps a donor through a switch.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdrestores]
  verbs: [get, list, watch, patch]
# Take the store from the EtcdBackup that a restore names; see whether any holds more than a surviving member.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdbackups]
  verbs: [get, list]
# Write status, which also offers the staged data to the cluster operator.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdrestores/status]
  verbs: [update]
# Follow the target's side of the restore.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdclusters]
  verbs: [get, list, watch]
# The donor pod.
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, create, delete]
# The Service that names the donor, so that a replacement has the same address.
- apiGroups: [""]
  resources: [services]
  verbs: [get, create, delete]
# Read the Secrets that a restore names; make and remove the donor's throwaway certificates, and record beside them the
# password that its root is given.
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, create, patch, delete]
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
