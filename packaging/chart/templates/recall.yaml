{{- $installer := include "name" . }}
{{- $name := printf "%s-recall" $installer }}
{{- define "hook" -}}
helm.sh/hook: pre-delete
helm.sh/hook-weight: {{ . | quote }}
helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
# Runs at `helm uninstall`, which stops if this fails.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}
  annotations:
    {{- include "hook" 1 | nindent 4 }}
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    spec:
      {{- include "pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      # Any node that is up will do, even if all are drained. To tolerate everything would include those that are down.
      tolerations:
        - {key: node.kubernetes.io/unschedulable, operator: Exists}
        - {key: node-role.kubernetes.io/control-plane, operator: Exists}
        {{- range .Values.tolerations }}
        {{- if .key }}
        - {{ toJson . }}
        {{- end }}
        {{- end }}
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      containers:
        - name: recall
          {{- include "image" . | nindent 10 }}
          {{- include "unprivileged" . | nindent 10 }}
          args:
            - fleet
            - recall
            - {{ $installer }}
            {{- include "flag" (list "api-server" .Values.apiServer) | indent 12 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  annotations: {{- include "hook" 0 | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  annotations: {{- include "hook" 0 | nindent 4 }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $installer }}], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [create, delete, get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  annotations: {{- include "hook" 0 | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  annotations: {{- include "hook" 0 | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  annotations: {{- include "hook" 0 | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
