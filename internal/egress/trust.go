package egress

import (
	"encoding/pem"
	"errors"
	"os"
)

// BundlePath is where a sandbox sees its Bundle.
const BundlePath = "/.envworker/ca.pem"

// systemBundles are where distributions keep their authorities as one file.
var systemBundles = []string{
	"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem",
}

// bundleVariables point the usual clients at a file of authorities. The first serves OpenSSL, Go and most others.
var bundleVariables = []string{
	"SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS",
	"NPM_CONFIG_CAFILE", "AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "CONDA_SSL_VERIFY", "DENO_CERT", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
}

// Bundle returns, as PEM, the authorities that the gate's sandboxes must trust: its own, the one that signs for hosts
// with secrets, and the host's.
func (g *Gate) Bundle(authority *Authority) ([]byte, error) {
	bundle := encode(authority.root.Leaf)
	for _, ca := range g.config.CAs {
		bundle = append(bundle, encode(ca)...)
	}
	for _, path := range append([]string{os.Getenv("SSL_CERT_FILE")}, systemBundles...) {
		system, err := os.ReadFile(path)
		if !errors.Is(err, os.ErrNotExist) {
			return append(bundle, certificatesOnly(system)...), err
		}
	}
	return bundle, nil
}

// certificatesOnly leaves out whatever else a PEM file holds, such as a key.
func certificatesOnly(data []byte) (kept []byte) {
	for block, rest := pem.Decode(data); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == "CERTIFICATE" {
			kept = append(kept, pem.EncodeToMemory(block)...)
		}
	}
	return kept
}

// Env returns the variables of the gate's sandboxes, as NAME=value: each secret's placeholder and, unless the image's
// own authorities will do, those that point at the Bundle.
func (g *Gate) Env() (env []string) {
	if len(g.config.CAs) > 0 || len(g.config.Secrets) > 0 {
		for _, name := range bundleVariables {
			env = append(env, name+"="+BundlePath)
		}
	}
	for _, secret := range g.config.Secrets {
		env = append(env, secret.Name+"="+Placeholder(secret.Name))
	}
	return env
}
