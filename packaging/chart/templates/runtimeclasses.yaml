apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: rust
handler: rust
scheduling:
  nodeSelector:
    io.containerd.rust.v2/ready: "true"
---
# The chart's own pods must not be tasks of the runtime that they remove, even if that is the default.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: {{ include "name" . }}
handler: {{ .Values.containerd.stockHandler | quote }}
