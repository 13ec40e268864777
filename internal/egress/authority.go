package egress

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"sync"
	"time"

	"github.com/envworker/envworker/internal/durable"
)

const (
	day           = 24 * time.Hour
	authorityLife = 30 * 365 * day
	leafLife      = 30 * day
)

// Authority signs the certificates that sandboxes see for the hosts that have secrets. Only sandboxes trust it.
type Authority struct {
	root tls.Certificate

	mu     sync.Mutex
	leaves map[string]*tls.Certificate // by host; only hosts from the config get one
}

// OpenAuthority reads the authority in the file at path, and makes it first if there is none. Sandboxes outlive the
// worker's process, and go on trusting it. The file holds the key, so it must be where no sandbox can read.
func OpenAuthority(path string) (*Authority, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		if data, err = newRoot(); err == nil {
			err = durable.Write(path, data)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("the sandboxes' certificate authority: %w", err)
	}
	root, err := tls.X509KeyPair(data, data)
	if err != nil {
		return nil, fmt.Errorf("%s is damaged; remove it to have a new one made: %w", path, err)
	}
	return &Authority{root: root, leaves: map[string]*tls.Certificate{}}, nil
}

func newRoot() ([]byte, error) {
	root, err := issue(&x509.Certificate{
		Subject:  pkix.Name{CommonName: "envworker sandbox CA " + rand.Text()[:8]},
		KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		IsCA:     true, MaxPathLenZero: true,
	}, authorityLife, nil)
	if err != nil {
		return nil, err
	}
	key, err := x509.MarshalPKCS8PrivateKey(root.PrivateKey)
	return append(encode(root.Leaf), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...), err
}

func encode(certificate *x509.Certificate) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate.Raw})
}

// issue makes a certificate with a new key. It signs itself if parent is nil.
func issue(template *x509.Certificate, life time.Duration, parent *tls.Certificate) (*tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template.NotBefore, template.NotAfter, template.BasicConstraintsValid = time.Now().Add(-day), time.Now().Add(life), true
	if parent == nil {
		parent = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, parent.Leaf, &key.PublicKey, parent.PrivateKey)
	if err != nil {
		return nil, err
	}
	leaf, err := x509.ParseCertificate(der)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}, err
}

func (a *Authority) certificate(host string) (*tls.Certificate, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if leaf := a.leaves[host]; leaf != nil && time.Until(leaf.Leaf.NotAfter) > day {
		return leaf, nil
	}
	template := &x509.Certificate{
		Subject:  pkix.Name{Organization: []string{"envworker"}},
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	if ip := net.ParseIP(host); ip != nil {
		template.IPAddresses = []net.IP{ip}
	} else {
		template.DNSNames = []string{host}
	}
	leaf, err := issue(template, leafLife, &a.root)
	if err != nil {
		return nil, fmt.Errorf("make a certificate: %w", err)
	}
	a.leaves[host] = leaf
	return leaf, nil
}
