# Writes by service accounts, which here are the operators: Kubernetes' own components use the admin certificate.
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  # This is a read, although it is sent as a create.
  - level: None
    resources: [{group: authorization.k8s.io}]
  - level: Metadata
    userGroups: [system:serviceaccounts]
    verbs: [create, update, patch, delete, deletecollection]
