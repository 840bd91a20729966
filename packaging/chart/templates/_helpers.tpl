{{- define "name" -}}
{{ .Release.Name | trunc 40 | trimSuffix "-" }}-installer
{{- end }}

{{/* The API version under which the server has mutating admission policies, if it has them. */}}
{{- define "policyVersion" -}}
{{- if .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" -}}
v1
{{- else if .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy" -}}
v1beta1
{{- end -}}
{{- end }}

{{- define "image" -}}
{{- $repository := required "set image.repository to where you have pushed the installer image" .Values.image.repository -}}
image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* On the host's network, these pods run before a node has any other. */}}
{{- define "pod" -}}
runtimeClassName: {{ include "name" . }}
hostNetwork: true
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
{{- end }}

{{- define "unprivileged" -}}
securityContext:
  runAsUser: 65534
  runAsNonRoot: true
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes a flag's name and its value. Kubernetes would expand $(NAME) in that. */}}
{{- define "flag" -}}
{{- with index . 1 }}
- {{ printf "--%s=%s" (index $ 0) (toString . | replace "$" "$$") | quote }}
{{- end }}
{{- end }}
