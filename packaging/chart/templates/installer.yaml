{{- $name := include "name" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: {{ $name }}}
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ toJson .Values.maxUnavailable }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: {{ $name }}}
    spec:
      {{- include "pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      serviceAccountName: {{ $name }}
      hostPID: true
      # The pod is ready once this has passed.
      initContainers:
        - name: install
          {{- include "image" . | nindent 10 }}
          securityContext: {privileged: true}
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - name: PATH
              value: {{ printf "%s:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin" .Values.binDirectory | quote }}
          args:
            - fleet
            - install
            - --node=$(NODE)
            - --pod-uid=$(POD_UID)
            {{- include "flag" (list "bin-directory" .Values.binDirectory) | indent 12 }}
            {{- include "flag" (list "containerd-config" .Values.containerd.config) | indent 12 }}
            {{- include "flag" (list "containerd" .Values.containerd.program) | indent 12 }}
            {{- include "flag" (list "restart-command" .Values.containerd.restartCommand) | indent 12 }}
            {{- include "flag" (list "restart-timeout" .Values.containerd.restartTimeout) | indent 12 }}
            {{- include "flag" (list "api-server" .Values.apiServer) | indent 12 }}
            {{- if kindIs "bool" .Values.default }}
            - {{ ternary "--default" "--no-default" .Values.default }}
            {{- end }}
            {{- with and .Values.admissionPolicy (include "policyVersion" .) }}
            - --policy=/apis/admissionregistration.k8s.io/{{ . }}/mutatingadmissionpolicybindings/hostpath-types
            {{- end }}
      containers:
        - name: idle
          {{- include "image" . | nindent 10 }}
          {{- include "unprivileged" . | nindent 10 }}
          args: [fleet, idle]
          resources:
            requests: {cpu: 1m, memory: 8Mi}
          volumeMounts:
            # In the place of the token, which it does not need.
            - {name: nothing, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
      volumes:
        - {name: nothing, emptyDir: {}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingadmissionpolicybindings]
    resourceNames: [hostpath-types]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
