package config

// WebSearch names the endpoint behind web_search.
type WebSearch struct{}
