apiVersion: v2
name: trimtab
description: Keeps Kubernetes pods the right size and evenly spread, without needless evictions.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
