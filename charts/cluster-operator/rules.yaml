# Watch EtcdClusters. The operator never edits a spec: the patch is for a finalizer, while joined to another etcd.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdclusters]
  verbs: [get, list, watch, patch]
# Write status, which also records each intended step before it is taken.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdclusters/status]
  verbs: [update]
# Needed to set blockOwnerDeletion on what a cluster owns.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdclusters/finalizers]
  verbs: [update]
# See the data that a restore offers.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdrestores]
  verbs: [list, watch]
# Members and their volumes. The patch keeps their labels true, and grows a volume.
- apiGroups: [""]
  resources: [pods, persistentvolumeclaims]
  verbs: [get, list, watch, create, patch, delete]
# Open the readiness gate that admits a member to the client Service.
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
# Restart a healthy member within the disruption budget.
- apiGroups: [""]
  resources: [pods/eviction]
  verbs: [create]
# The peer and client Services, and the join list. Kubernetes requires delete, here and below, in order to give an
# orphaned object a new owner. None of them is ever deleted.
- apiGroups: [""]
  resources: [services, configmaps]
  verbs: [get, list, watch, create, patch, delete]
# Stop a node drain from breaking quorum.
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch, delete]
# Limit who can connect to a cluster's ports.
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
# See that a restored cluster will have room for its volumes.
- apiGroups: [""]
  resources: [resourcequotas]
  verbs: [list]
# The Secrets that a cluster names, one at a time, and its own: certificates, and root's last password.
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, create, patch, delete]
# See which member a backup reads, before defragmenting one, and which backup operators to admit.
- apiGroups: [etcd.database.coreos.com]
  resources: [etcdbackups]
  verbs: [list]
# See whether a member of the etcd that a cluster joined is stopped, before removing it.
- apiGroups: [apps]
  resources: [statefulsets]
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
  resourceNames: [etcd-operator]
  verbs: [get, list, watch, patch]
