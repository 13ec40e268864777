apiVersion: v2
name: envworker
description: Workers that run an AI agent's tools in sandboxes
type: application
version: 0.1.0
kubeVersion: ">=1.27.0-0"
