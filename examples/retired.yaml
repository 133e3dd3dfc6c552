# Serves a copy of a retired claim on its loopback address. Fill in claimName. Use the image that the member ran, or
# 3.5.30 for an older one. Without authentication, leave out env.
apiVersion: v1
kind: Pod
metadata: {name: retired}
spec:
  restartPolicy: Never
  securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
  volumes:
    - {name: old, persistentVolumeClaim: {claimName: example-7xk2m9, readOnly: true}}
    - {name: copy, emptyDir: {}}
  initContainers:
    - name: copy
      image: quay.io/coreos/etcd:v3.6.14
      command: [etcdutl, snapshot, restore, /old/data/member/snap/db, --skip-hash-check, --data-dir=/copy/data]
      volumeMounts: [{name: old, mountPath: /old}, {name: copy, mountPath: /copy}]
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  containers:
    - name: etcd
      image: quay.io/coreos/etcd:v3.6.14
      command: [etcd, --data-dir=/copy/data]
      env:
        - {name: ETCDCTL_USER, value: root}
        - {name: ETCDCTL_PASSWORD, valueFrom: {secretKeyRef: {name: example-root, key: password}}}
      volumeMounts: [{name: copy, mountPath: /copy}]
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
