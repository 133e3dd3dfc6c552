# Teaches Argo CD the health of the three kinds. It is a patch for Argo CD's own settings:
#   kubectl --namespace argocd patch configmap argocd-cm --patch-file examples/argocd-health.yaml
# With Argo CD's chart, put these keys under configs.cm.
data:
  resource.customizations.health.etcd.database.coreos.com_EtcdCluster: &check |
    local status, conditions = obj.status or {}, {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local function is(kind, value)
      return conditions[kind] ~= nil and conditions[kind].status == value
    end
    local function reason(kind)
      return conditions[kind] and conditions[kind].reason
    end
    local function say(health, kind)
      return {status = health, message = (reason(kind) or kind) .. ": " .. (conditions[kind].message or "")}
    end

    -- The operator cannot record the generation of an object that it cannot read.
    if reason("Stalled") == "InvalidObject" then
      return say("Degraded", "Stalled")
    end
    -- A result of coreos/etcd-operator has no generation.
    local generation = status.observedGeneration or obj.metadata.generation
    if generation ~= obj.metadata.generation or conditions.Ready == nil then
      return {status = "Progressing", message = "Waiting for the operator to see this spec"}
    end
    if is("Stalled", "True") then
      return say("Degraded", "Stalled")
    end

    -- Degraded fails a sync, so an object that has never worked may still wait for the others of its application.
    if status.phase == "Running" and reason("Available") == "QuorumLost" and reason("Ready") == "QuorumLost" then
      return say("Degraded", "Available")
    end
    if is("Ready", "False") and (status.lastSuccessDate or status.drill and status.drill.lastSuccess) then
      return say("Degraded", "Ready")
    end
    if reason("Degraded") == "RevisionWentBack" then
      return say("Degraded", "Degraded")
    end

    if reason("Ready") == "Paused" or reason("Ready") == "Suspended" then
      return say(status.phase == "Running" and is("Ready", "False") and "Degraded" or "Suspended", "Ready")
    end
    if not is("Ready", "True") then
      return say("Progressing", "Ready")
    end
    if reason("Ready") == "Hibernated" then return say("Suspended", "Ready") end
    if is("Continuous", "False") then
      return say("Progressing", "Continuous")
    end
    return say("Healthy", "Ready")
  resource.customizations.health.etcd.database.coreos.com_EtcdBackup: *check
  resource.customizations.health.etcd.database.coreos.com_EtcdRestore: *check
