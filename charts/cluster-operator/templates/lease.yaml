# The operator fills in this Lease. It is part of the release so that uninstalling removes it, which is what lets another
# install take over this one's objects.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  {{- include "quorate.metadata" . | nindent 2 }}
