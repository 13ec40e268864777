package e2e

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/internal/doctor"
)

func TestDoctorPassesThisHostAndLeavesNothing(t *testing.T) {
	t.Parallel()
	temporary := rig.TempDir(t)
	w := rig.NewWorker(t, "max_sessions: 10\nmax_memory: 5GiB\nprofiles: {large: {memory: 3GiB}}", "TMPDIR="+temporary, "ANTHROPIC_ENVIRONMENT_KEY=made-up")
	output, code := rig.Run(t, w.Command("doctor"))
	if code != 0 || strings.Count(output, "ok    ") != 12 {
		t.Errorf("exit code %d:\n%s", code, output)
	}
	rig.Contains(t, output, "up to 3.0 GiB a session, or 30 GiB for 10", "held to 5.0 GiB", "up to 10 GiB a session, or 100 GiB for 10")
	if left, _ := os.ReadDir(temporary); len(left) > 0 {
		t.Errorf("left: %v", left)
	}
}

func TestDoctorFindsWhatARuntimeLeavesOut(t *testing.T) {
	t.Parallel()
	dir := rig.TempDir(t)
	// This runtime takes the seccomp filter out of each container's spec.
	rig.Check(t, os.WriteFile(filepath.Join(dir, "careless"), []byte(`#!/bin/bash
for arg; do [[ $last = --bundle ]] && sed -i 's/"seccomp":/"ignored":/' "$arg/config.json"; last=$arg; done
exec runc "$@"
`), 0o755))
	cmd := rig.NewWorker(t, "sandbox: {runtime: "+dir+"/careless}", "TMPDIR="+dir).Command("doctor", "--json")
	var stdout strings.Builder
	cmd.Stdout = &stdout
	_, code := rig.Run(t, cmd)
	var diagnosis struct{ Findings []doctor.Finding }
	rig.Check(t, json.Unmarshal([]byte(stdout.String()), &diagnosis))
	var failures string
	for _, finding := range diagnosis.Findings {
		if !finding.OK {
			failures += finding.Check + ": " + finding.Fix + "\n"
		}
	}
	if code != 1 || failures != "system calls and privileges are limited: install an OCI runtime that was built with libseccomp\n" {
		t.Errorf("exit code %d:\n%s", code, stdout.String())
	}
}
