# shellcheck shell=bash
# kube-router's policy controller on each node. Without it the testbed stores NetworkPolicies and enforces none.

on_node() { nsenter "--net=/run/netns/$TESTBED-n$1" "${@:2}"; }

# Its other controllers are on by default. They would take over routes and Services, and call EC2's metadata address.
start_enforcer() {
  local n program=${EXTRA_ENFORCER:-}/kube-router
  [[ -n ${EXTRA_ENFORCER:-} && -x $program ]] || die "set EXTRA_ENFORCER to a folder that holds the program kube-router"
  [ "$FAMILY" = 4 ] || die "the enforcer needs a testbed on IPv4"
  "$HERE/tools" enforcer
  for n in "${NODES[@]}"; do
    alive "enforcer$n" || spawn "enforcer$n" nsenter "--net=/run/netns/$TESTBED-n$n" "$(readlink -f "$program")" \
      --run-firewall --run-router=false --run-service-proxy=false --enable-cni=false --disable-source-dest-check=false \
      --kubeconfig "$KUBECONFIG" --hostname-override "n$n" --service-cluster-ip-range "$SERVICES" --health-port 0
  done
  for n in "${NODES[@]}"; do await on_node "$n" iptables --list-rules KUBE-ROUTER-FORWARD; done
}

# Its rules outlive it. Nothing else on a node uses ipset.
stop_enforcer() {
  local n
  for n in "${NODES[@]}"; do
    [ -e "$STATE/pid/enforcer$n" ] || continue
    stop "enforcer$n"
    on_node "$n" iptables-save --table filter | grep -Ev 'KUBE-(ROUTER|NWPLCY|POD-FW)' | on_node "$n" iptables-restore
    await on_node "$n" ipset destroy
    rm "$STATE/pid/enforcer$n"
  done
}
