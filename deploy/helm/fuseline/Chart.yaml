apiVersion: v2
name: fuseline
description: An ONNX inference service that fuses by meaning, verifies the result and explains its plan
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
