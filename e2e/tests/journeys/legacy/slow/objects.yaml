# Objects as coreos/etcd-operator stored them, and some that it accepted but could not run. A label gives the reason
# that Quorate is to report. The clusters are paused, so that none gets members.
apiVersion: etcd.database.coreos.com/v1beta2
kind: EtcdCluster
metadata: {name: running}
spec:
  size: 3
  paused: true
  repository: quay.io/coreos/etcd
  version: 3.2.13
  TLS: {}
  selfHosted: {}
  pod:
    resources: {}
    ClusterDomain: ""
    busyboxImage: ""
    persistentVolumeClaimSpec: {accessModes: [ReadWriteOnce], dataSource: null, resources: {requests: {storage: 1Gi}}}
status:
  phase: Running
  size: 3
  serviceName: running-client
  clientPort: 2379
  members: {ready: [running-b4x2k9w7qz], unready: [running-c8m5t2v6hd]}
  currentVersion: 3.2.13
  targetVersion: ""
  conditions:
    - {type: Available, status: "True", reason: Cluster available, lastUpdateTime: "2019-03-01T10:00:00Z", lastTransitionTime: "2019-03-01T10:00:00Z"}
    - {type: Scaling, status: "True", reason: Scaling up, message: "Current cluster size: 2, desired cluster size: 3"}
---
apiVersion: etcd.database.coreos.com/v1beta2
kind: EtcdCluster
metadata: {name: 1-name.that-no-service-could-have}
spec: {size: 1, paused: true, pod: null}
status: {phase: "", size: 0, members: {}, currentVersion: "", targetVersion: ""}
---
apiVersion: etcd.database.coreos.com/v1beta2
kind: EtcdCluster
metadata: {name: refused}
spec: {size: 0, paused: true, pod: {labels: {app: mine}}, TLS: {static: {operatorSecret: alone}}}
status: {phase: Failed, reason: "cluster failed to be created", size: 0, members: {}, currentVersion: "", targetVersion: ""}
---
apiVersion: etcd.database.coreos.com/v1beta2
kind: EtcdBackup
metadata: {name: once, labels: {expect: Inherited}}
spec:
  etcdEndpoints: ["http://running-client:2379"]
  storageType: S3
  s3: {path: bucket/once, awsSecret: absent, forcePathStyle: false}
status: {succeeded: false, Reason: "failed to save snapshot", lastSuccessDate: null}
---
apiVersion: etcd.database.coreos.com/v1beta2
kind: EtcdBackup
metadata: {name: periodic, labels: {expect: SecretNotFound}, finalizers: [backup-operator-periodic]}
spec:
  etcdEndpoints: ["running-client:2379"]
  storageType: ABS
  backupPolicy: {backupIntervalInSecond: 125, maxBackups: 4, timeoutInSecond: -1}
  abs: {path: container/db, absSecret: absent}
  unknown: {field: 1}
status: {succeeded: true, etcdVersion: 3.2.13, etcdRevision: 7, lastSuccessDate: "2019-03-01T10:00:00Z"}
---
apiVersion: etcd.database.coreos.com/v1beta2
kind: EtcdBackup
metadata: {name: unreadable, labels: {expect: InvalidObject}, finalizers: [backup-operator-periodic]}
spec:
  storageType: S3
  backupPolicy: {backupIntervalInSecond: 125, maxBackups: -1}
  s3: {path: no-key, awsSecret: "", forcePathStyle: false}
status: {succeeded: false, Reason: "spec.etcdEndpoints should not be empty", lastSuccessDate: null}
---
apiVersion: etcd.database.coreos.com/v1beta2
kind: EtcdRestore
metadata: {name: running, labels: {expect: Inherited}}
spec:
  etcdCluster: {name: running}
  backupStorageType: S3
  s3: {path: bucket/once, awsSecret: absent, endpoint: "", forcePathStyle: false}
status: {succeeded: true}
---
apiVersion: etcd.database.coreos.com/v1beta2
kind: EtcdRestore
metadata: {name: unreadable, labels: {expect: InvalidObject}}
spec: {etcdCluster: {name: ""}, backupStorageType: ""}
status: {succeeded: true}
