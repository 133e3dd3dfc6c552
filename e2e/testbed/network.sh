# shellcheck shell=bash
# A hub with a bridge, and three nodes plugged into it. No namespace has a link to the host.
# shellcheck disable=SC2034 # the other parts use these addresses

addresses() {
  if [ "$FAMILY" = 6 ]; then
    HUB=fd77::1 HUB_HOST='[fd77::1]' PREFIX=64 PODS=fd78::/16 SERVICES=fd79::/112 API_SERVICE=fd79::1
    ANY=:: LOOPBACK=::1
  else
    HUB=10.77.0.1 HUB_HOST=10.77.0.1 PREFIX=24 PODS=10.78.0.0/16 SERVICES=10.79.0.0/16 API_SERVICE=10.79.0.1
    ANY=0.0.0.0 LOOPBACK=127.0.0.1
  fi
}

node_ip() { echo "$HUB$1"; }

node_pods() { if [ "$FAMILY" = 6 ]; then echo "fd78:$1::/64"; else echo "10.78.$1.0/24"; fi; }

ip_in() { ip -n "$TESTBED-$1" "${@:2}"; }

# Redirects would teach the hub to bypass the node that translates Service addresses for it.
new_namespace() {
  ip netns add "$TESTBED-$1"
  nsenter "--net=/run/netns/$TESTBED-$1" sysctl -qew "net.ipv4.ip_forward=$2" "net.ipv6.conf.all.forwarding=$2" \
    net.ipv{4,6}.conf.{all,default}.accept_redirects=0 net.ipv4.conf.{all,default}.send_redirects=0 \
    net.ipv6.conf.{all,default}.accept_dad=0 net.bridge.bridge-nf-call-ip{,6}tables="$2"
  ip_in "$1" link set lo up
}

network() {
  local n peer
  [ -d /proc/sys/net/bridge ] || modprobe br_netfilter || die "the testbed needs the kernel module br_netfilter"
  new_namespace hub 0
  # A bridge otherwise borrows a port's address, and changes it when that node is unplugged.
  ip_in hub link add br0 address 02:77:00:00:00:01 type bridge mcast_snooping 0
  ip_in hub addr add "$HUB/$PREFIX" dev br0
  ip_in hub link set br0 up
  for n in "${NODES[@]}"; do
    new_namespace "n$n" 1
    ip_in hub link add "v$n" type veth peer name eth0 netns "$TESTBED-n$n"
    ip_in hub link set "v$n" master br0 up
    ip_in "n$n" addr add "$(node_ip "$n")/$PREFIX" dev eth0
    ip_in "n$n" link set eth0 up
    ip_in "n$n" route add default via "$HUB"
    ip_in hub route add "$(node_pods "$n")" via "$(node_ip "$n")"
    for peer in "${NODES[@]}"; do
      [ "$peer" = "$n" ] || ip_in "n$n" route add "$(node_pods "$peer")" via "$(node_ip "$peer")"
    done
  done
  route_services
}

plugged() { [[ $(ip_in hub -o link show "v$1") == *"master br0"* ]]; }

# The hub has no kube-proxy and borrows a node's. It changes node only when it must, since that breaks connections.
route_services() {
  local n
  for n in $(cat "$STATE/gateway" 2>/dev/null) "${NODES[@]}"; do
    plugged "$n" || continue
    ip_in hub route replace "$SERVICES" via "$(node_ip "$n")"
    echo "$n" >"$STATE/gateway"
    return
  done
}

# Packets are dropped, not refused, and the node keeps its carrier and its addresses.
cut_node() {
  ip_in hub link set "v$1" nomaster
  route_services
}

heal_node() {
  ip_in hub link set "v$1" master br0
  route_services
}
