apiVersion: v2
name: tensorferry
description: A disaggregated inference pipeline on GPU nodes, behind a gRPC gateway
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
