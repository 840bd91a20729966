image:
  # Where you have pushed the installer image that `make dist` writes. It is required.
  repository: ""
  # The default is the chart's version.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# true makes it each node's default handler, which static pods need. false gives the default back.
# Unset, it leaves the default as it is.
default: null

# Which nodes get it. A node that is no longer selected keeps what it has, until the chart is removed.
nodeSelector:
  kubernetes.io/os: linux
# If all those nodes have a taint of your own, name its key here too, for the removal's sake.
tolerations:
  - operator: Exists
# How many nodes an upgrade works on at once.
maxUnavailable: 1

# Where the API server has mutating admission policies, install ours and set trust_annotation.
admissionPolicy: true

# On the node. It must be writable, and not mounted noexec.
binDirectory: /usr/local/bin

containerd:
  # These are found by themselves for plain containerd, k3s, RKE2 and k0s.
  config: ""
  program: ""
  # For the node's shell. The default restarts containerd's systemd unit.
  restartCommand: ""
  # If containerd is not back by then, its config is restored.
  restartTimeout: 2m
  # The handler that the chart's own pods run under. It must not be "rust".
  stockHandler: runc

# Such as https://10.0.0.1:6443, if nodes cannot reach the API server's service address.
apiServer: ""
