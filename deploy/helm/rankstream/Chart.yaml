apiVersion: v2
name: rankstream
description: The workers, the collector and the retraining of one rankstream algorithm
type: application
version: 0.1.0
kubeVersion: ">=1.27.0-0"
