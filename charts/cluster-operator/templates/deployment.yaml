apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "quorate.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "quorate.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (dict) (.Values.podLabels | default dict) (include "quorate.objectLabels" . | fromYaml) | toYaml | nindent 8 }}
      {{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" "8080" }}
      {{- with merge (dict) (.Values.podAnnotations | default dict) (ternary $scrape (dict) .Values.monitoring.scrapeAnnotations) }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "quorate.install" . }}
      terminationGracePeriodSeconds: 10
      enableServiceLinks: false
      # The user comes from the image, so that a platform may assign another.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      {{- range $field := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "topologySpreadConstraints" "affinity" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if not .Values.affinity }}
      # A standby is of most use on another node.
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "quorate.selector" . | nindent 20 }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "quorate.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/usr/local/bin/{{ .Chart.Annotations.operator }}]
          args:
            {{- if eq .Values.watch "all" }}
            - --all-namespaces
            {{- else if eq .Values.watch "annotated" }}
            - --cluster-wide
            {{- end }}
            - --log-format={{ .Values.logFormat }}
            - --lease-name={{ include "quorate.install" . }}
            - --lease-duration={{ .Values.leaderElection.leaseDuration }}
            - --renew-deadline={{ .Values.leaderElection.renewDeadline }}
            - --retry-period={{ .Values.leaderElection.retryPeriod }}
            {{- with include (print .Chart.Annotations.operator ".args") . }}
            {{- . | nindent 12 }}
            {{- end }}
          env:
            - {name: MY_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: MY_POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: MY_POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
