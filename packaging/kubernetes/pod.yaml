apiVersion: v1
kind: Pod
metadata:
  name: hello-rust
  annotations:
    # Optional. kubelet does not pass a volume's type on, so this tells the shim.
    io.containerd.rust.v2/hostpath-types: /etc/os-release=File
spec:
  runtimeClassName: rust
  restartPolicy: Never
  containers:
    - name: hello
      image: busybox
      imagePullPolicy: IfNotPresent
      command: [head, -n1, /node-release]
      volumeMounts:
        - {name: release, mountPath: /node-release, readOnly: true}
  volumes:
    - name: release
      hostPath: {path: /etc/os-release, type: File}
