//go:build deploy

package e2e

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/envworker/envworker/e2e/rig"
)

const chartDir = "../deploy/helm/envworker"

var chartRequired = []string{"--set", "image=registry.example.com/envworker:1,secretName=envworker"}

// chartCluster starts Kubernetes' control plane on loopback, and returns a kubeconfig. There is no node.
func chartCluster(t *testing.T) string {
	dir, token := t.TempDir(), rand.Text()
	file := func(name, content string) string {
		path := filepath.Join(dir, name)
		rig.Check(t, os.WriteFile(path, []byte(content), 0o600))
		return path
	}
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	rig.Check(t, err)
	keyFile := file("key", string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})))
	etcd, peer, port := "http://"+rig.FreeAddress(t), "http://"+rig.FreeAddress(t), strings.TrimPrefix(rig.FreeAddress(t), "127.0.0.1:")
	rig.Start(t, exec.Command("etcd", "--data-dir", dir+"/etcd", "--listen-client-urls", etcd, "--advertise-client-urls", etcd,
		"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--initial-cluster", "default="+peer))
	rig.Start(t, exec.Command("kube-apiserver", "--etcd-servers", etcd, "--cert-dir", dir, "--secure-port", port,
		"--bind-address", "127.0.0.1", "--advertise-address", "127.0.0.1", "--endpoint-reconciler-type", "none",
		"--allow-privileged", "--token-auth-file", file("tokens", token+",admin,1,system:masters\n"),
		"--service-cluster-ip-range", "10.96.0.0/24", "--service-account-issuer", "test",
		"--service-account-key-file", keyFile, "--service-account-signing-key-file", keyFile))
	config := file("kubeconfig", fmt.Sprintf(`{"apiVersion": "v1", "kind": "Config", "current-context": "c",
		"clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:%s", "certificate-authority": %q}}],
		"users": [{"name": "c", "user": {"token": %q}}],
		"contexts": [{"name": "c", "context": {"cluster": "c", "user": "c", "namespace": "agents"}}]}`, port, dir+"/apiserver.crt", token))
	rig.Eventually(t, "the API server", func() bool {
		return exec.Command("kubectl", "--kubeconfig", config, "get", "--raw", "/readyz").Run() == nil
	})
	rig.Start(t, exec.Command("kube-controller-manager", "--kubeconfig", config, "--controllers", "statefulset",
		"--secure-port", "0", "--leader-elect=false"))
	return config
}

func TestChartIsAcceptedByKubernetes(t *testing.T) {
	config, cache := chartCluster(t), t.TempDir()
	client := func(name string, args ...string) string {
		t.Helper()
		command := exec.Command(name, args...)
		command.Env = append(os.Environ(), "KUBECONFIG="+config, "HOME="+cache)
		return rig.Must(t, command)
	}
	get := func(object, path string) string {
		t.Helper()
		return client("kubectl", "get", object, "--ignore-not-found", "--output", "jsonpath="+path)
	}
	want := func(object, path, value string) {
		t.Helper()
		if got := get(object, path); got != value {
			t.Errorf("%s of %s is %q, want %q", path, object, got, value)
		}
	}
	upgrade := func(args ...string) {
		t.Helper()
		client("helm", slices.Concat([]string{"upgrade", "--install", "envworker", chartDir, "--namespace", "agents",
			"--set", "storage.className=fast"}, chartRequired, args)...)
	}
	configWorks := func() {
		t.Helper()
		path := filepath.Join(t.TempDir(), "config.yaml")
		rig.Check(t, os.WriteFile(path, []byte(get("configmap/envworker", `{.data.config\.yaml}`)), 0o600))
		rig.Must(t, rig.Command(t, nil, "check", "--config", path))
	}

	client("helm", append([]string{"lint", "--strict", chartDir}, chartRequired...)...)
	client("kubectl", "create", "namespace", "agents")
	client("kubectl", "label", "namespace", "agents", "pod-security.kubernetes.io/enforce=privileged")
	client("kubectl", "create", "secret", "generic", "envworker", "--from-literal", "ANTHROPIC_ENVIRONMENT_ID=env_1",
		"--from-literal", "ANTHROPIC_ENVIRONMENT_KEY=made-up")
	upgrade()
	// Some of a template's faults show only when a pod is made from it.
	rig.Eventually(t, "the first pod", func() bool { return get("pod/envworker-0", "{.kind}") == "Pod" })
	want("pod/envworker-0", "{.spec.terminationGracePeriodSeconds}", "60")
	want("pod/envworker-0", "{.spec.containers[0]['livenessProbe', 'readinessProbe'].httpGet.path}", "/healthz /readyz")
	want("pvc/state-envworker-0", "{.spec.resources.requests.storage} {.spec.storageClassName}", "100Gi fast")
	want("pdb/envworker", "{.spec.maxUnavailable}", "1")
	want("hpa/envworker", "{.kind}", "")
	configWorks()

	const checksum = "{.spec.template.metadata.annotations.checksum/config}"
	before := get("statefulset/envworker", checksum)
	upgrade("--values", "testdata/fleet-values.yaml")
	rig.Eventually(t, "the third pod", func() bool { return get("pod/envworker-2", "{.kind}") == "Pod" })
	want("pod/envworker-2", "{.spec.terminationGracePeriodSeconds}", "150")
	want("pod/envworker-2", "{.metadata.labels.team} {.spec.tolerations[0].key} {.spec.containers[0].volumeMounts[2].name}", "agents sandboxes ca")
	if get("statefulset/envworker", checksum) == before {
		t.Error("a new config does not replace the pods")
	}
	configWorks()

	upgrade("--values", "testdata/fleet-values.yaml", "--set", "autoscaling.enabled=true")
	want("hpa/envworker", "{.spec.metrics[0].external['metric.name', 'target.averageValue']}", "envworker_demand 7500m")
	client("helm", "uninstall", "envworker", "--namespace", "agents")
	want("pvc/state-envworker-0", "{.kind}", "PersistentVolumeClaim")
}

func TestChartRefusesWhatCannotWork(t *testing.T) {
	for values, want := range map[string]string{
		"replicas=2":               "needs config.workspace_store",
		"autoscaling.enabled=true": "needs config.workspace_store",
		"image=":                   "set image",
		"secretName=":              "set secretName",
		"replicaCount=2":           "replicaCount",
		"config.drain=5m":          "set drainSeconds",
		"config.state_dir=/data":   "remove config.state_dir",
		"config.metrics.listen=:1": "remove config.metrics.listen",
		"autoscaling.enabled=true,autoscaling.minReplicas=2,autoscaling.maxReplicas=1": "minReplicas is above",
	} {
		out, err := exec.Command("helm", slices.Concat([]string{"template", chartDir}, chartRequired, []string{"--set", values})...).CombinedOutput()
		if err == nil || !strings.Contains(string(out), want) {
			t.Errorf("--set %s: %v, want a refusal with %q:\n%s", values, err, want, out)
		}
	}
}
