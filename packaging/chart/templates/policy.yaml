{{- /* A node that trusts the annotation without the policy would trust a forged one. */}}
{{- $isNeeded := .Values.admissionPolicy }}
{{- if not $isNeeded }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- $isNeeded = or $isNeeded (hasKey (.metadata.labels | default dict) "io.containerd.rust.v2/trusts-annotation") }}
{{- end }}
{{- end }}
{{- $version := include "policyVersion" . }}
{{- if and $isNeeded (eq $version "v1") }}
{{ .Files.Get "kubernetes/admission-policy-v1.yaml" }}
{{- else if and $isNeeded $version }}
{{ .Files.Get "kubernetes/admission-policy.yaml" }}
{{- end }}
