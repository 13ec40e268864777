//go:build !linux

package mcpbridge

import "syscall"

// attributes give a server its own session, away from the worker's terminal.
func attributes(credential *syscall.Credential) *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setsid: true, Credential: credential}
}
