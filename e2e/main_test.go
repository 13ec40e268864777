// Package e2e tests the built binaries from outside, on real containerd, runc and websockets. It needs root.
package e2e

import (
	"os"
	"testing"

	"github.com/envworker/envworker/e2e/rig"
	"github.com/envworker/envworker/sandbox"
)

func TestMain(m *testing.M) {
	sandbox.RunDaemonIfAsked()
	code := m.Run()
	if rig.SharedScope.Close(); rig.SharedScope.Failed() {
		code = 1
	}
	os.Exit(code)
}
