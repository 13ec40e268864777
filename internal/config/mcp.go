package config

// MCPServer is one internal MCP server.
type MCPServer struct{}
