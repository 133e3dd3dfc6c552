# OpenShift's rule for users, in the namespaces that have a range: a pod that names no user or fsGroup is given the
# range's first, and one that names another user than the range's, or another fsGroup than that first, is refused.
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata: {name: user-range}
spec:
  reinvocationPolicy: Never
  matchConstraints:
    namespaceSelector: {matchExpressions: [{key: quorate.test/user-range, operator: Exists}]}
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]
  mutations:
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >
          Object{spec: Object.spec{securityContext: Object.spec.securityContext{
            runAsUser: object.spec.?securityContext.?runAsUser.orValue(
              int(namespaceObject.metadata.annotations["openshift.io/sa.scc.uid-range"].split("/")[0])),
            fsGroup: object.spec.?securityContext.?fsGroup.orValue(
              int(namespaceObject.metadata.annotations["openshift.io/sa.scc.supplemental-groups"].split("/")[0]))}}}
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata: {name: user-range}
spec: {policyName: user-range}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: user-range}
spec:
  matchConstraints:
    namespaceSelector: {matchExpressions: [{key: quorate.test/user-range, operator: Exists}]}
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]
  variables:
    - name: users
      expression: namespaceObject.metadata.annotations["openshift.io/sa.scc.uid-range"].split("/").map(n, int(n))
    - name: group
      expression: int(namespaceObject.metadata.annotations["openshift.io/sa.scc.supplemental-groups"].split("/")[0])
  validations:
    - expression: >
        (object.spec.containers + object.spec.?initContainers.orValue([]))
          .map(c, c.?securityContext.?runAsUser.orValue(object.spec.securityContext.runAsUser))
          .all(user, user >= variables.users[0] && user < variables.users[0] + variables.users[1])
      message: runAsUser must be in the namespace's range
      reason: Forbidden
    - expression: object.spec.securityContext.fsGroup == variables.group
      message: fsGroup must be the first of the namespace's range
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: user-range}
spec: {policyName: user-range, validationActions: [Deny]}
