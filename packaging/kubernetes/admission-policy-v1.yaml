# Writes each pod's mounted hostPaths and their types into the annotation that the shim reads, in
# place of whatever the author wrote. Once this is in force, set trust_annotation on the nodes.
#
# This is for Kubernetes 1.36 and later.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: hostpath-types
spec:
  # An author who got past it could ask whether any path exists on a node.
  failurePolicy: Fail
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      # An update of the status can change annotations too.
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods, pods/status]}
  matchConditions:
    - name: has-a-hostpath-or-the-annotation
      expression: >-
        object.spec.?volumes.orValue([]).exists(volume, has(volume.hostPath))
          || "io.containerd.rust.v2/hostpath-types" in object.metadata.?annotations.orValue({})
  variables:
    - name: containers
      expression: object.spec.?initContainers.orValue([]) + object.spec.containers
    # A path that the annotation could not hold exactly is left out.
    - name: volumes
      expression: >-
        object.spec.?volumes.orValue([]).filter(volume, has(volume.hostPath)
          && volume.hostPath.path.matches(r"^/([^,\pC]*[^,\pC\pZ])?$"))
    # For each volume and container: whether the container mounts the volume.
    - name: mounted
      expression: >-
        variables.volumes.map(volume, variables.containers.map(container,
          container.?volumeMounts.orValue([]).exists(mount, mount.name == volume.name)))
    # For each container: the directories that it can write in. A privileged init container can anywhere.
    - name: writable
      expression: >-
        variables.containers.transformList(index, container,
          index < object.spec.?initContainers.orValue([]).size()
            && container.?securityContext.?privileged.orValue(false) ? ["/"] : variables.volumes
          .filter(volume, container.?volumeMounts.orValue([])
            .exists(mount, mount.name == volume.name && !mount.?readOnly.orValue(false)))
          .map(volume, (volume.hostPath.path + "/").replace("//", "/")))
    # A path is late if a container that starts before its first user can write above it.
    - name: entries
      expression: >-
        variables.volumes.transformList(index, volume, true in variables.mounted[index],
          volume.hostPath.path + "=" + volume.hostPath.?type.orValue("")
            + (variables.writable.exists(earlier, tops, earlier < variables.mounted[index].indexOf(true)
              && tops.exists(top, volume.hostPath.path.startsWith(top))) ? ":late" : ""))
  mutations:
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >-
          Object{metadata: Object.metadata{annotations:
            {"io.containerd.rust.v2/hostpath-types": variables.entries.join(",")}}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: hostpath-types
spec:
  policyName: hostpath-types
---
# A Binding's annotations are copied to its pod without passing the policy above.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: hostpath-types
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [bindings, pods/binding]}
  validations:
    - expression: '!("io.containerd.rust.v2/hostpath-types" in object.metadata.?annotations.orValue({}))'
      message: a Binding may not set the annotation io.containerd.rust.v2/hostpath-types
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: hostpath-types
spec:
  policyName: hostpath-types
  validationActions: [Deny]
