# A client of the cluster `example`, with TLS.auto and authentication as in docs/tls.md. Apply it in that namespace.
apiVersion: apps/v1
kind: Deployment
metadata: {name: client}
spec:
  selector: {matchLabels: {app: client}}
  template:
    metadata: {labels: {app: client}}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      volumes: [{name: etcd, secret: {secretName: example-client-tls}}]
      containers:
        - name: client
          image: quay.io/coreos/etcd:v3.6.14
          command: [etcdctl, watch, --prefix, /]
          env:
            - {name: ETCDCTL_ENDPOINTS, value: "https://example-client:2379"}
            - {name: ETCDCTL_CERT, value: /etcd/tls.crt}
            - {name: ETCDCTL_KEY, value: /etcd/tls.key}
            - {name: ETCDCTL_CACERT, value: /etcd/ca.crt}
            # With authentication on. Give a real application a user of its own.
            - {name: ETCDCTL_USER, value: root}
            - {name: ETCDCTL_PASSWORD, valueFrom: {secretKeyRef: {name: example-root, key: password}}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: etcd, mountPath: /etcd, readOnly: true}]
