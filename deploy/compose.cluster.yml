# Connects the stack to a cluster instead of the recording. It is a dry run unless TRIMTAB_DRY_RUN=false.
#   kubectl config view --minify --flatten > ~/trimtab.kubeconfig
#   CLUSTER_KUBECONFIG=~/trimtab.kubeconfig CLUSTER_USER=$(id -u) \
#     docker compose --file docker-compose.yml --file deploy/compose.cluster.yml up --build
# The file must need no exec plugin, and must name a server that containers can reach.

# A separate Compose project, so that the example's records never mix with the cluster's.
name: trimtab-cluster

x-environment: &environment
  TRIMTAB_RECORDING: ""
  TRIMTAB_DRY_RUN: ${TRIMTAB_DRY_RUN:-true}
  TRIMTAB_REBALANCE: ${TRIMTAB_REBALANCE:-false}

x-with-cluster: &with-cluster
  user: ${CLUSTER_USER:?set it to the id of the user who owns the kubeconfig}
  environment: {<<: *environment, TRIMTAB_KUBECONFIG: /kubeconfig}
  volumes: ["${CLUSTER_KUBECONFIG:?set it to the path of a kubeconfig}:/kubeconfig:ro"]

services:
  watcher: *with-cluster
  evictor: *with-cluster
  reporter: *with-cluster
  recommender: {environment: *environment}
  updater: {environment: *environment}
  topology: {environment: *environment}
  console: {environment: *environment}
  # The API server cannot call into this network. Without admission, nothing is steered or evicted for its size.
  admission: {profiles: [unreachable]}
