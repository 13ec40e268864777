package mcpbridge

import "syscall"

// attributes give a server its own session, away from the worker's terminal, and end it if the worker is killed.
func attributes(credential *syscall.Credential) *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setsid: true, Credential: credential, Pdeathsig: syscall.SIGKILL}
}
