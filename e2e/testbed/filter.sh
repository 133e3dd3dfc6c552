# shellcheck shell=bash
# Packet filters about one pod. Each function takes the pod's node and address; the rules live on that node.

filter_table() { echo "inet pod_${1//[.:]/_}"; }

node_nft() { nsenter "--net=/run/netns/$TESTBED-n$1" nft -f -; }

ip_family() { if [ "$FAMILY" = 6 ]; then echo ip6; else echo ip; fi; }

# Sends the pod's new connections to an etcd member to a port of the hub.
divert() {
  local ip
  ip=$(ip_family)
  node_nft "$1" <<E
table $(filter_table "$2") {
  chain divert {
    type nat hook prerouting priority dstnat - 10
    $ip saddr $2 $ip daddr $3 tcp dport 2379 dnat $ip to $HUB_HOST:$4
  }
}
E
}

# Drops all packets of the pod's watches, as a load balancer that has forgotten them would, and prints their ports.
# Under TLS a watch shows as a connection on which the API server has sent long after it last received.
swallow_watches() {
  local ip port
  ip=$(ip_family)
  for port in $("${IN_HUB[@]}" ss -HOtni state established sport = :6443 dst "[$2]" | awk '{
    sent = received = 0
    for (i = 5; i <= NF; i++) {
      if ($i ~ /^lastsnd:/) sent = substr($i, 9)
      if ($i ~ /^lastrcv:/) received = substr($i, 9)
    }
    sub(/.*:/, "", $4)
    if (received - sent > 500) print $4
  }'); do
    node_nft "$1" <<E
table $(filter_table "$2") {
  chain swallow {
    type filter hook forward priority filter - 10
    $ip saddr $2 tcp sport $port drop
    $ip daddr $2 tcp dport $port drop
  }
}
E
    echo "$port"
  done
}

# Drops the raft traffic of an etcd member, in both directions.
cut_peers() {
  local ip
  ip=$(ip_family)
  node_nft "$1" <<E
table $(filter_table "$2") {
  chain peers {
    type filter hook forward priority filter - 10
    $ip saddr $2 tcp dport 2380 drop
    $ip daddr $2 tcp dport 2380 drop
  }
}
E
}

# Drops the calls to an etcd member's client port.
cut_clients() {
  node_nft "$1" <<E
table $(filter_table "$2") {
  chain clients {
    type filter hook forward priority filter - 10
    $(ip_family) daddr $2 tcp dport 2379 drop
  }
}
E
}

# Adding the table first makes this work whether or not it is there.
unfilter() { printf '%s table %s\n' add "$(filter_table "$2")" delete "$(filter_table "$2")" | node_nft "$1"; }
