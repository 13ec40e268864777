package config

import "github.com/envworker/envworker/mcpbridge"

func (c *Config) MCP() (map[string]mcpbridge.Server, error) { return nil, nil }
