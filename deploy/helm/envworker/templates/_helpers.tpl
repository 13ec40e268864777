{{/* A StatefulSet's name is at most 52 characters, since a label holds it and a hash. */}}
{{- define "envworker.name" -}}
{{- $name := contains "envworker" .Release.Name | ternary .Release.Name (printf "%s-envworker" .Release.Name) -}}
{{- $name | replace "." "-" | trunc 52 | trimSuffix "-" | quote -}}
{{- end -}}

{{- define "envworker.selector" -}}
app.kubernetes.io/name: envworker
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "envworker.metadata" -}}
name: {{ include "envworker.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "envworker.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
  helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{- define "envworker.port" -}}9470{{- end -}}

{{/* The config file: the user's keys, and those that the pod's spec depends on. */}}
{{- define "envworker.config" -}}
{{- $config := .Values.config -}}
{{- if hasKey $config "drain" }}{{ fail "set drainSeconds, not config.drain: the pod's grace period follows it" }}{{ end -}}
{{- if hasKey $config "state_dir" }}{{ fail "remove config.state_dir: the chart puts it on the worker's volume" }}{{ end -}}
{{- if ($config.metrics).listen }}{{ fail "remove config.metrics.listen: the chart sets it for the probes" }}{{ end -}}
{{- $own := dict "drain" (printf "%ds" (int .Values.drainSeconds)) "metrics" (dict "listen" (printf ":%s" (include "envworker.port" .))) -}}
{{- merge $own $config | toYaml -}}
{{- end -}}
