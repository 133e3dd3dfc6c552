# shellcheck shell=bash
# A node: containerd, kubelet and kube-proxy, in network, PID, mount and cgroup namespaces of their own.

ZONE=topology.kubernetes.io/zone

zone_label() { [[ " ${ZONED_NODES[*]} " != *" $1 "* ]] || echo "$ZONE=z$1"; }

node_config() {
  local n=$1 dir=$STATE/n$1
  mkdir -p "$dir/cni"
  cat >"$dir/cni/pods.conflist" <<E
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "dataDir": "$dir/ipam", "subnet": "$(node_pods "$n")", "routes": [{"dst": "$ANY/0"}]}}]}
E
  # restrict_oom_score_adj and KubeletInUserNamespace let both run without CAP_SYS_RESOURCE.
  cat >"$dir/containerd.toml" <<E
version = 2
root = "$dir/containerd"
state = "/run/containerd"
grpc.address = "$dir/containerd.sock"
plugins."io.containerd.internal.v1.opt".path = "$dir/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "local.test/busybox:1"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
netns_mounts_under_state_dir = true
stats_collect_period = 600
cni = { bin_dir = "$TOOLS/servers/lib/cni", conf_dir = "$dir/cni" }
E
  # The back-off of a crashing container is capped, so that a test does not wait minutes for its next start.
  cat >"$dir/kubelet.yaml" <<E
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$dir/containerd.sock
featureGates: {KubeletInUserNamespace: true, KubeletCrashLoopBackOffMax: true}
crashLoopBackOff: {maxContainerRestartPeriod: 10s}
oomScoreAdj: 0
cgroupDriver: cgroupfs
failSwapOn: false
address: "$ANY"
healthzBindAddress: "$LOOPBACK"
clusterDNS: ["$HUB"]
clusterDomain: $DOMAIN
resolvConf: ""
podLogsDir: $dir/pod-logs
volumePluginDir: $dir/volume-plugins
kubeAPIQPS: 200
kubeAPIBurst: 400
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
evictionHard: {memory.available: 50Mi, nodefs.available: 0%, imagefs.available: 0%}
imageGCHighThresholdPercent: 100
imageGCLowThresholdPercent: 99
E
}

cgroup_v2() { [ -e /sys/fs/cgroup/cgroup.controllers ]; }

# On cgroup v1 the nodes nest under whoever starts the testbed, so that the same limits bind its pods. On v2 a
# cgroup that holds processes cannot have such children, so they go at the top.
plan_cgroups() {
  local controller path parent
  if cgroup_v2; then
    echo /sys/fs/cgroup
  else
    while IFS=: read -r _ controller path; do
      parent=/sys/fs/cgroup/${controller#name=}${path%/}
      [ -z "$controller" ] || [ ! -d "$parent" ] || echo "$parent"
    done </proc/self/cgroup
  fi >"$STATE/cgroup-parents"
}

cgroups_of() { sed "s|\$|/$TESTBED-n$1|" "$STATE/cgroup-parents" 2>/dev/null || true; }

remove_cgroups() {
  local cgroup
  for cgroup in $(cgroups_of "$1"); do
    [ ! -d "$cgroup" ] || find "$cgroup" -depth -type d -delete || return
  done
}

set_weight() {
  local cgroup
  for cgroup in $(cgroups_of "$1"); do
    [ ! -e "$cgroup/cpu.shares" ] || echo $((1024 * $2)) >"$cgroup/cpu.shares"
    [ ! -e "$cgroup/cpu.weight" ] || echo $((100 * $2)) >"$cgroup/cpu.weight"
  done
}

apply_weight() { [ ! -e "$STATE/node-weight" ] || set_weight "$1" "$(<"$STATE/node-weight")"; }

# Beside heavy nodes the hub's programs share one weight, as node 0. A kubelet reports its pods one by one, so an API
# server that starves delays every new address. Apart, they weigh about 4.
weigh_with_hub() {
  local cgroup
  [ -e "$STATE/node-weight" ] || return 0
  for cgroup in $(cgroups_of 0 | grep -v /cpuset/); do
    mkdir -p "$cgroup"
    echo "$1" >"$cgroup/cgroup.procs"
  done
  set_weight 0 $(($(<"$STATE/node-weight") / 2 + 4))
}

# By default all of a node's pods together get as much of a busy CPU as any one program of the hub.
weigh_nodes() {
  local n name
  echo "$1" >"$STATE/node-weight"
  for n in "${NODES[@]}"; do apply_weight "$n"; done
  for name in etcd apiserver controllers scheduler dns minio provisioner; do
    gone "$name" || weigh_with_hub "$(pid_of "$name")"
  done
}

start_node() {
  heal_node "$1"
  alive "n$1" || spawn "n$1" "$HERE/cluster" _enter "$1"
}

stop_node() {
  cut_node "$1"
  stop "n$1"
  # They can be removed only once the node's last process has gone.
  await remove_cgroups "$1"
}

enter_node() {
  local cgroup file
  for cgroup in $(cgroups_of "$1"); do
    mkdir -p "$cgroup"
    if [[ $cgroup == /sys/fs/cgroup/cpuset/* ]]; then
      for file in cpus mems; do cat "$cgroup/../cpuset.$file" >"$cgroup/cpuset.$file"; done
    fi
    echo $$ >"$cgroup/cgroup.procs"
  done
  apply_weight "$1"
  exec nsenter "--net=/run/netns/$TESTBED-n$1" unshare --cgroup "$HERE/cluster" _isolate "$1"
}

isolate_node() {
  local cgroup
  # As in systemd's system.slice. Otherwise each thread that starts a container would weigh half as much as all pods.
  for cgroup in $(cgroups_of "$1" | grep -v /cpuset/); do
    mkdir -p "$cgroup/init"
    echo $$ >"$cgroup/init/cgroup.procs"
  done
  if cgroup_v2; then
    sed 's/[^ ]\+/+&/g' "$cgroup/cgroup.controllers" >"$cgroup/cgroup.subtree_control"
  fi
  # A PID namespace of its own: killing this one process is a power cut for the whole node.
  exec unshare --mount --propagation slave --uts --pid --fork --kill-child --mount-proc "$HERE/cluster" _node "$1"
}

mount_at() { mkdir -p "$1" && mount "${@:2}" none "$1"; }

node_mounts() {
  local dir=$STATE/n$1 controller private setting
  umount -R /sys/fs/cgroup
  if [ "$(cat "$STATE/cgroup-parents")" = /sys/fs/cgroup ]; then
    mount_at /sys/fs/cgroup -t cgroup2
  else
    mount_at /sys/fs/cgroup -t tmpfs
    while IFS=: read -r _ controller _; do
      [ -z "$controller" ] || mount_at "/sys/fs/cgroup/${controller#name=}" -t cgroup -o "${controller/#name=/none,name=}"
    done </proc/self/cgroup
  fi
  for private in /run/containerd /var/lib/kubelet /var/lib/cni /var/log/containers; do mount_at $private -t tmpfs; done
  # The kubelet insists on these values. Files mounted over them keep the host's settings as they are.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1; do
    echo "${setting#*=}" >"$dir/${setting##*/}"
    mount --bind "$dir/${setting##*/}" "/proc/sys/${setting%=*}"
  done
  mount --make-rshared /
}

run_node() {
  local n=$1 dir=$STATE/n$1 archive
  hostname "n$n"
  node_mounts "$n"
  export "${THRIFTY_GO[@]}"
  containerd --config "$dir/containerd.toml" >>"$STATE/log/containerd$n.log" 2>&1 &
  await node_ctr "$n" version
  if [ ! -e "$dir/imported" ]; then
    for archive in "$STATE"/images/*.tar; do node_ctr "$n" images import "$archive"; done
    touch "$dir/imported"
  fi
  kubelet --config "$dir/kubelet.yaml" --kubeconfig "$KUBECONFIG" --root-dir "$dir/kubelet" --cert-dir "$dir/pki" \
    --node-ip "$(node_ip "$n")" --node-labels "$(zone_label "$n")" --housekeeping-interval 50s \
    >>"$STATE/log/kubelet$n.log" 2>&1 &
  await kube get node "n$n"
  kube-proxy --kubeconfig "$KUBECONFIG" --proxy-mode nftables --cluster-cidr "$PODS" --oom-score-adj 0 \
    --bind-address "$(node_ip "$n")" \
    --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 \
    >>"$STATE/log/proxy$n.log" 2>&1 &
  wait
}

node_ctr() { ctr -a "$STATE/n$1/containerd.sock" -n k8s.io "${@:2}"; }

load() {
  local n imports=()
  for n in "${NODES[@]}"; do
    node_ctr "$n" images import "$1" >/dev/null &
    imports+=($!)
  done
  for n in "${imports[@]}"; do wait "$n"; done
}

has_etcd() {
  local version
  for version; do
    [ -e "$STATE/images/etcd-$version.tar" ] || die "testbed $TESTBED has no image of etcd $version." \
      "Put its etcd, etcdctl and etcdutl in \$EXTRA_ETCD/$version"
  done
}

version_in() { "$1/etcd" --version | awk 'NR == 1 {print $3}'; }

# Like the official image, it holds etcd's programs and no shell. Takes their folder and the archive to write.
etcd_image() {
  local program programs=()
  for program in etcd etcdctl etcdutl; do
    [ ! -e "$1/$program" ] || programs+=("$1/$program=/usr/local/bin/$program")
  done
  "$HERE/image" "$2" "quay.io/coreos/etcd:v$(version_in "$1")" '"Cmd": ["/usr/local/bin/etcd"]' "${programs[@]}"
}

# Gives a running testbed the versions of EXTRA_ETCD that it lacks.
add_etcd() {
  local bin archive
  for bin in ${EXTRA_ETCD:+"$EXTRA_ETCD"/*}; do
    archive=$STATE/images/etcd-$(version_in "$bin").tar
    [ ! -e "$archive" ] || continue
    etcd_image "$bin" "$archive.new"
    load "$archive.new"
    mv "$archive.new" "$archive"
  done
}

# EXTRA_ETCD may name a folder with one folder of etcd's programs for each further version.
images() {
  local image bin version
  for image in local.test/busybox:1 busybox:1.28.0-glibc; do
    "$HERE/image" "images/busybox-${image##*:}.tar" "$image" '"Entrypoint": ["/bin/busybox", "sleep", "2147483647"]' \
      "$TOOLS/trixie/usr/bin/busybox=/bin/"{busybox,sh,nslookup,sleep}
  done
  for bin in "$TOOLS"/{bookworm,trixie,sid}/usr/bin ${EXTRA_ETCD:+"$EXTRA_ETCD"/*}; do
    etcd_image "$bin" "images/etcd-$(version_in "$bin").tar"
  done
  # The probes of coreos/etcd-operator need a shell, which etcd's images had up to 3.4.22.
  for bin in "$TOOLS"/etcd-3.[23]/bin "$TOOLS/bookworm/usr/bin"; do
    version=$(version_in "$bin")
    "$HERE/image" "images/shell-$version.tar" "quorate.test/etcd-shell:v$version" '"Cmd": ["/usr/local/bin/etcd"]' \
      "$bin/etcd=/usr/local/bin/etcd" "$bin/etcdctl=/usr/local/bin/etcdctl" "$TOOLS/trixie/usr/bin/busybox=/bin/sh"
  done
  for version in 3.4.23 3.5.16 3.5.30; do
    [ -e "images/etcd-$version.tar" ] ||
      die "Debian no longer has etcd $version, which the tests name; put its programs in \$EXTRA_ETCD/$version"
  done
}
