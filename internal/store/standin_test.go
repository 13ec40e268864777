//go:build !deploy

package store

import "testing"

func TestOnStandIn(t *testing.T) { runScenarios(t) }
