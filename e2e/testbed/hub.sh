# shellcheck shell=bash
# What runs in the hub: the control plane, DNS, the volume provisioner, the object stores and a proxy.

kube() { "${IN_HUB[@]}" kubectl --cache-dir "$STATE/kubectl" --request-timeout 10s "$@"; }

NEW_KEY=(-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes)

certificate() {
  openssl req "${NEW_KEY[@]}" -keyout "$1.key" -subj "$2" |
    openssl x509 -req -CA ca.crt -CAkey ca.key -CAcreateserial -days 365 -out "$1.crt" \
      -extfile <(echo "subjectAltName=$3")
}

credentials() {
  {
    openssl req -x509 "${NEW_KEY[@]}" -keyout ca.key -out ca.crt -subj /CN=ca -days 365
    certificate api /CN=api "IP:$HUB,IP:$API_SERVICE,DNS:kubernetes.default.svc"
    certificate admin /O=system:masters/CN=admin DNS:admin
    openssl genrsa -out accounts.key 2048
  } 2>log/openssl.log
  install -m 600 /dev/stdin kubeconfig <<E
apiVersion: v1
kind: Config
current-context: testbed
clusters: [{name: testbed, cluster: {server: "https://$HUB_HOST:6443", certificate-authority: $STATE/ca.crt}}]
users: [{name: admin, user: {client-certificate: $STATE/admin.crt, client-key: $STATE/admin.key}}]
contexts: [{name: testbed, context: {cluster: testbed, user: admin}}]
E
}

control_plane() {
  credentials
  spawn etcd "${IN_HUB[@]}" env "${THRIFTY_GO[@]}" etcd --data-dir etcd --unsafe-no-fsync
  # It is the busiest program here, and memory is less scarce than cores.
  GOGC=400 GOMEMLIMIT=2GiB spawn apiserver "${IN_HUB[@]}" kube-apiserver --etcd-servers=http://127.0.0.1:2379 \
    --advertise-address="$HUB" --bind-address="$HUB" --service-cluster-ip-range="$SERVICES" \
    --authorization-mode=RBAC --enable-admission-plugins=OwnerReferencesPermissionEnforcement \
    --feature-gates=MutatingAdmissionPolicy=true --runtime-config=admissionregistration.k8s.io/v1beta1=true \
    --tls-cert-file=api.crt --tls-private-key-file=api.key --client-ca-file=ca.crt \
    --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
    --service-account-issuer=https://kubernetes.default.svc --kubelet-preferred-address-types=InternalIP \
    --audit-policy-file="$HERE/audit.yaml" --audit-log-path=log/audit.jsonl --audit-log-maxsize=10000
  await kube get --raw /readyz
  local common=(--kubeconfig kubeconfig --leader-elect=false --secure-port=0 --kube-api-qps=200 --kube-api-burst=400)
  spawn controllers "${IN_HUB[@]}" kube-controller-manager "${common[@]}" \
    --root-ca-file ca.crt --service-account-private-key-file accounts.key
  spawn scheduler "${IN_HUB[@]}" kube-scheduler "${common[@]}"
}

freeze_api() { alive etcd && kill -STOP "$(pid_of etcd)"; }

thaw_api() {
  alive etcd && kill -CONT "$(pid_of etcd)"
  await kube get --raw /readyz
}

dns_config() {
  local ttl=5 cache=
  # A record stays in the cache no longer than its own TTL, so that goes up too, as in kubeadm's configuration.
  [ "$DNS_CACHE" = 0 ] || ttl=$DNS_CACHE cache="cache $DNS_CACHE"
  cat >Corefile <<E
$DOMAIN:53 in-addr.arpa:53 ip6.arpa:53 {
  bind $HUB
  kubernetes $DOMAIN in-addr.arpa ip6.arpa {
    kubeconfig $KUBECONFIG testbed
    pods insecure
    ttl $ttl
  }
  $cache
}
testbed.test:53 {
  bind $HUB
  hosts /dev/null {
    $HUB proxy.testbed.test
  }
}
.:53 {
  bind $HUB
  template ANY ANY {
    rcode NXDOMAIN
  }
}
E
  printf '%s\n' "nameserver $HUB" "search svc.$DOMAIN $DOMAIN" "options ndots:5 timeout:1" >hub-resolv.conf
  echo 'hosts: files dns' >hub-nsswitch.conf
}

start_dns() {
  alive dns || spawn dns "${IN_HUB[@]}" env "${THRIFTY_GO[@]}" coredns -conf Corefile
  await "$HERE/cluster" run getent hosts kubernetes.default.svc
}

listening() { "${IN_HUB[@]}" bash -c ": </dev/tcp/$HUB/$1"; }

# It passes on calls to one name, which is MinIO's and which only the proxy can resolve.
start_proxy() {
  echo "$HUB store.outside.test" >proxy-hosts
  echo store.outside.test >proxy-filter
  printf '%s\n' "Listen $HUB" "Port 3128" "MaxClients 1000" "LogLevel Connect" "Filter \"$STATE/proxy-filter\"" \
    "FilterDefaultDeny Yes" >proxy.conf
  spawn proxy "${IN_HUB[@]}" unshare --mount --propagation slave sh -ec \
    'mount --bind proxy-hosts /etc/hosts; exec "$@"' - "$TOOLS/proxy/usr/bin/tinyproxy" -d -c proxy.conf
}

services() {
  mkdir minio azurite
  MINIO_ROOT_USER=testbed MINIO_ROOT_PASSWORD=testbed-secret MINIO_UPDATE=off MINIO_BROWSER=off \
    spawn minio "${IN_HUB[@]}" minio server --address "$HUB_HOST:9000" --certs-dir minio-certs minio
  spawn azurite "${IN_HUB[@]}" node "$TOOLS/azurite/node_modules/.bin/azurite-blob" --disableTelemetry \
    --blobHost "$HUB" --location azurite --skipApiVersionCheck --disableProductStyleUrl
  start_proxy
  kube apply -f "$HERE/storage.yaml" -f "$HERE/user-range.yaml" >/dev/null
  spawn provisioner "${IN_HUB[@]}" ./provisioner --kubeconfig kubeconfig --root "$STATE/volumes" --tool ./volume
  dns_config
  start_dns
  await listening 3128
  await listening 9000
  await listening 10000
}

# Ready, and rid of the taints that follow a fault a little later.
all_ready() {
  local states
  states=$(kube get nodes -o 'jsonpath={range .items[*]}{.status.conditions[?(@.type=="Ready")].status}{.spec.taints[?(@.effect=="NoExecute")].key}{.spec.taints[?(@.key=="node.kubernetes.io/not-ready")].key}{"\n"}{end}')
  echo "$states"
  [ "$(grep -cx True <<<"$states")" = ${#NODES[@]} ] && kube get serviceaccount default
}

# The mounts are private to the command. nsswitch.conf keeps it from asking a resolver daemon of the host.
run_in_hub() {
  export TESTBED_STATE=$STATE TESTBED_HUB=$HUB TESTBED_DOMAIN=$DOMAIN KUBECACHEDIR=$STATE/kubectl
  # shellcheck disable=SC2016
  exec "${IN_HUB[@]}" unshare --mount --propagation slave sh -ec '
    for file in resolv.conf nsswitch.conf; do mount --bind "$TESTBED_STATE/hub-$file" "/etc/$file"; done
    exec "$@"' - "$@"
}
