package config

import (
	"fmt"
	"net"
	"strconv"
)

// Metrics says where metrics and the health endpoints are served.
type Metrics struct {
	Listen string `yaml:"listen"`
}

func (m *Metrics) check() error {
	_, port, err := net.SplitHostPort(m.Listen)
	if err == nil {
		_, err = strconv.ParseUint(port, 10, 16)
	}
	if err != nil && m.Listen != "" {
		return fmt.Errorf("listen: %q is not an address and port (try 127.0.0.1:9464, or :9464 for every address)", m.Listen)
	}
	return nil
}
