#!/usr/bin/env bash
# kubernetes.yaml against a real API server and the Dask operator. No pod can run there, so the
# commands of the operator's deployments run in network namespaces instead, with CPU workers.
# `kopf` must come from an environment that has dask-kubernetes.
# shellcheck source=cluster/checks/sandbox.sh
. "$(dirname "$0")/sandbox.sh"
needs etcd kube-apiserver kubectl kopf openssl
enter_sandbox
operator=$("$(dirname "$(readlink -f "$(command -v kopf)")")/python" -c \
  'import dask_kubernetes; print(*dask_kubernetes.__path__)') || skip "kopf has no dask-kubernetes"

etcd --data-dir /run/etcd &>etcd.log &
openssl genrsa -out /run/accounts.key 2048 2>/dev/null
token=$(openssl rand -hex 16)
echo "$token,admin,1,system:masters" >/run/tokens
kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir /run/api --token-auth-file /run/tokens \
  --bind-address 127.0.0.1 --advertise-address 192.0.2.10 --service-cluster-ip-range 198.51.100.0/24 \
  --service-account-{key-file,signing-key-file}=/run/accounts.key \
  --service-account-issuer https://head &>api.log &
export KUBECONFIG=/run/kubeconfig
eventually 60 test -s /run/api/apiserver.crt
{
  kubectl config set-cluster it --server https://127.0.0.1:6443 \
    --certificate-authority /run/api/apiserver.crt
  kubectl config set-credentials admin --token "$token"
  kubectl config set-context it --cluster it --user admin --namespace default
  kubectl config use-context it
  eventually 120 kubectl get namespace default
  kubectl label namespace default pod-security.kubernetes.io/warn=restricted
  kubectl create -f "$operator/operator/deployment/helm/dask-kubernetes-operator/crds"
  eventually 60 kubectl wait --for condition=Established crd --all
} >/dev/null
kopf run --module dask_kubernetes.operator.controller --all-namespaces --standalone &>operator.log &

"$PYTHON" "$recipes/node.py" key cluster.pem
kubectl create secret generic multigpu-key --from-file cluster.pem >/dev/null
kubectl apply --validate=strict --warnings-as-errors -f "$recipes/kubernetes.yaml" &>apply.log ||
  fail "the manifest was refused"
three_deployments() { [ "$(kubectl get deployments --output name | wc -l)" = 3 ]; }
eventually 120 three_deployments
kubectl get service multigpu-scheduler >/dev/null || fail "the operator made no service"
kubectl get deployments --output json | sed 's/"name": "multigpu-\(sch\|def\)/"name": "copy-\1/' |
  kubectl create --dry-run=server --warnings-as-errors -f - &>pods.log || fail "the pods' security"
passed "the manifest is valid; the operator makes its service and three deployments of restricted pods"

# words COMPONENT LIST: the command of that list's container, with its paths moved to /run.
words() {
  local path="{range .items[0].spec.template.spec.$2[0]['command','args'][*]}{@}{'\n'}{end}"
  mapfile -t command < <(kubectl get deployments -l "dask.org/component=$1" -o "jsonpath=$path" |
    sed 's|^/|/run/|; s/=cuda$/=cpu/')
}
mkdir -p /run/{secret,key,opt/multigpu}
ln -s "$recipes" /run/opt/multigpu/cluster
kubectl get secret multigpu-key -o 'jsonpath={.data.cluster\.pem}' | base64 -d >/run/secret/cluster.pem
echo "192.0.2.10 multigpu-scheduler" >>/run/hosts
words scheduler initContainers && "${command[@]}"
words scheduler containers
"${command[@]}" &>scheduler.log &
words worker containers
for host in node1 node2; do on $host "${command[@]}" --workers 1 &>$host.log & done
"$PYTHON" "$recipes/node.py" run /run/key/cluster.pem tls://multigpu-scheduler:8786 \
  "$PYTHON" "$probe" node1 node2 &>probe.log || fail "the probe"
passed "the pods' commands form a cluster that solves; every port refuses a client without the key"
