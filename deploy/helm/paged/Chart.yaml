apiVersion: v2
name: paged
description: Serves a language model over the OpenAI API and gRPC, one GPU to a replica
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
