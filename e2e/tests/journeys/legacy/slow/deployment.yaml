# The RBAC and the pod that users of coreos/etcd-operator have, with Quorate's image. Some run the three programs in
# one pod, which asks the most of them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: old-operator}
rules:
  - {apiGroups: [etcd.database.coreos.com], resources: [etcdclusters, etcdbackups, etcdrestores], verbs: ["*"]}
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: ["*"]}
  - {apiGroups: [""], resources: [pods, services, endpoints, persistentvolumeclaims, events], verbs: ["*"]}
  - {apiGroups: [apps], resources: [deployments], verbs: ["*"]}
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: etcd-operator}
spec:
  selector: {matchLabels: {name: etcd-operator}}
  template:
    metadata: {labels: {name: etcd-operator}}
    spec:
      containers:
        - name: cluster
          image: quorate:dev
          command: [etcd-operator, -cluster-wide=false, -gc-interval, 10m, -chaos-level, "-1", -listen-addr, ":8080"]
          readinessProbe: {httpGet: {path: /readyz, port: 8080}, periodSeconds: 1}
          env: &env
            - {name: MY_POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: MY_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - name: backup
          image: quorate:dev
          command: [etcd-backup-operator]
          env: *env
        - name: restore
          image: quorate:dev
          command: [/usr/local/bin/etcd-restore-operator, -create-crd=false]
          readinessProbe: {tcpSocket: {port: 19999}, periodSeconds: 1}
          env: *env
