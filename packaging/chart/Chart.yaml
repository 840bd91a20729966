apiVersion: v2
name: containerd-shim-rust
description: Puts the containerd runtime io.containerd.rust.v2 on each node, as the RuntimeClass "rust".
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">= 1.24.0-0"
