# What Quorate needs beyond the role of coreos/etcd-operator. Bind it to the account that the old Deployments run as:
#   kubectl -n NAMESPACE create rolebinding quorate-migration --clusterrole quorate-migration --serviceaccount NAMESPACE:ACCOUNT
# With -cluster-wide, create a clusterrolebinding instead. The charts need none of this.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: quorate-migration
rules:
  # Status is now a subresource.
  - apiGroups: [etcd.database.coreos.com]
    resources: [etcdclusters/status, etcdclusters/finalizers, etcdbackups/status, etcdrestores/status]
    verbs: [update]
  # The election.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update]
  # Admit a member to the client Service.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # Restart a member within the disruption budget, and keep that budget.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  # Keep strangers from a cluster's ports.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
  # See that a restored cluster will have room for its volumes and its seed.
  - apiGroups: [""]
    resources: [resourcequotas, limitranges]
    verbs: [list]
  # See whether a member of the etcd that a cluster joined is stopped.
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [get]
  # The join list.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, patch, delete]
  # The members' checked copy of their certificates.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, patch, delete]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  # Tell a dead node from a drained one, and see their zones. Optional, and granted only by a ClusterRoleBinding.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list]
  # See which nodes a volume is tied to. The same holds.
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get]
  # Take the user that OpenShift assigns to a namespace. Optional.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
