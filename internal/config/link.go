package config

// Link says how a worker reaches its control plane.
type Link struct{}

// Hub configures the hub command.
type Hub struct{}
