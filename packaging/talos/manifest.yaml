version: v1alpha1
metadata:
  name: containerd-shim-rust
  version: "@VERSION@"
  author: The containerd-shim-rust authors
  description: The containerd runtime io.containerd.rust.v2, as the handler "rust".
  compatibility:
    talos:
      version: "@TALOS@"
