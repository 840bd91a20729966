# Copies the types of a pod's hostPath volumes into the annotation that the shim reads.
#
# Kubernetes 1.34 needs these flags on kube-apiserver:
#   --feature-gates=MutatingAdmissionPolicy=true
#   --runtime-config=admissionregistration.k8s.io/v1beta1=true
#
# It leaves alone an annotation that the author wrote, untyped volumes, paths that the annotation
# cannot hold, and the mirrors of static pods, whose own manifests need the annotation by hand.
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata:
  name: hostpath-types
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: not-annotated-and-no-mirror
      expression: >-
        !object.metadata.?annotations.orValue({}).exists(key,
          key in ["io.containerd.rust.v2/hostpath-types", "kubernetes.io/config.mirror"])
  variables:
    - name: entries
      expression: >-
        object.spec.?volumes.orValue([])
          .filter(volume, volume.?hostPath.?type.orValue("") != ""
            && volume.hostPath.path.matches("^/[^,\\n\\r]*$"))
          .map(volume, volume.hostPath.path + "=" + volume.hostPath.type)
  mutations:
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >-
          variables.entries.size() == 0 ? Object{} :
            Object{metadata: Object.metadata{annotations:
              {"io.containerd.rust.v2/hostpath-types": variables.entries.join(",")}}}
  reinvocationPolicy: IfNeeded
  # kubelet checks the types too, so a fault here need not stop pods.
  failurePolicy: Ignore
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: hostpath-types
spec:
  policyName: hostpath-types
