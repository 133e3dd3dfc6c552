# The namespace of these examples, and a throwaway S3 store in it with the bucket `backups`. It forgets everything
# when its pod goes: real backups belong outside the cluster that they protect.
apiVersion: v1
kind: Namespace
metadata:
  name: quorate-demo
  labels:
    app.kubernetes.io/part-of: quorate-demo
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: Secret
metadata: {name: store, namespace: quorate-demo}
stringData:
  credentials: |
    [default]
    aws_access_key_id = example
    aws_secret_access_key = example-secret
  config: |
    [default]
    region = us-east-1
---
apiVersion: v1
kind: Service
metadata: {name: store, namespace: quorate-demo}
spec:
  selector: {app: store}
  ports: [{name: s3, port: 9000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: store, namespace: quorate-demo}
spec:
  selector: {matchLabels: {app: store}}
  template:
    metadata: {labels: {app: store}}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
      volumes: [{name: data, emptyDir: {}}]
      containers:
        - name: minio
          image: quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z
          command: [minio, server, /data]
          env:
            - {name: HOME, value: /tmp}
            - {name: MINIO_ROOT_USER, value: example}
            - {name: MINIO_ROOT_PASSWORD, value: example-secret}
            - {name: MINIO_BROWSER, value: "off"}
            - {name: MINIO_UPDATE, value: "off"}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          readinessProbe: {httpGet: {path: /minio/health/cluster, port: 9000}, periodSeconds: 2}
          volumeMounts:
            - {name: data, mountPath: /data}
            # Makes the kubelet create the folder /data/backups, which MinIO takes for a bucket.
            - {name: data, mountPath: /bucket, subPath: backups}
