package config

// Network says what a sandbox can reach.
type Network struct{}

// SandboxSecret is a secret that a sandbox can use without seeing it.
type SandboxSecret struct{}
