// Package storetest gives tests a bucket. It is a real SeaweedFS under the build tag deploy, and otherwise a stand-in.
package storetest

import (
	"context"
	"crypto/tls"
	"encoding/pem"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
)

// The bucket, and the keys that open it.
const (
	Bucket    = "workspaces"
	AccessKey = "storetest-access"
	SecretKey = "storetest-secret"
)

// A Fault comes between a client and the server.
type Fault func(w http.ResponseWriter, r *http.Request, server http.Handler)

// Door is one client's way to a server, over TLS on loopback.
type Door struct {
	URL    *url.URL
	TLS    *tls.Config
	CAFile string
	Client *minio.Client
	fault  atomic.Pointer[Fault]
}

// NewDoor opens a door that lasts for the test.
func NewDoor(t testing.TB, server http.Handler) *Door {
	t.Helper()
	d := &Door{CAFile: filepath.Join(t.TempDir(), "ca.pem")}
	d.Break(nil)
	front := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if fault := *d.fault.Load(); fault != nil {
			fault(w, r, server)
		} else {
			server.ServeHTTP(w, r)
		}
	}))
	front.Config.ErrorLog = log.New(io.Discard, "", 0)
	front.StartTLS()
	t.Cleanup(front.Close)
	transport := front.Client().Transport.(*http.Transport)
	d.URL, d.TLS = &url.URL{Scheme: "https", Host: front.Listener.Addr().String()}, transport.TLSClientConfig.Clone()
	err := os.WriteFile(d.CAFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: front.Certificate().Raw}), 0o600)
	if err == nil {
		d.Client, err = minio.New(d.URL.Host, &minio.Options{
			Creds: credentials.NewStaticV4(AccessKey, SecretKey, ""), Secure: true, Transport: transport,
		})
	}
	if err != nil {
		t.Fatal(err)
	}
	return d
}

// Break puts fault in the way of later requests. Nil mends the door.
func (d *Door) Break(fault Fault) { d.fault.Store(&fault) }

// Objects lists the names that follow prefix, with those of unfinished uploads.
func (d *Door) Objects(t testing.TB, prefix string) (names []string) {
	t.Helper()
	for object := range d.Client.ListObjectsIter(context.Background(), Bucket, minio.ListObjectsOptions{Prefix: prefix, Recursive: true}) {
		if object.Err != nil {
			t.Fatal(object.Err)
		}
		names = append(names, strings.TrimPrefix(object.Key, prefix))
	}
	for upload := range d.Client.ListIncompleteUploads(context.Background(), Bucket, prefix, true) {
		if upload.Err != nil {
			t.Fatal(upload.Err)
		}
		names = append(names, "unfinished:"+strings.TrimPrefix(upload.Key, prefix))
	}
	return names
}

// Refuse answers the requests whose path ends in suffix with an error that clients do not retry.
func Refuse(suffix string) Fault {
	return func(w http.ResponseWriter, r *http.Request, server http.Handler) {
		if strings.HasSuffix(r.URL.Path, suffix) {
			fail(w, http.StatusForbidden, "AccessDenied")
		} else {
			server.ServeHTTP(w, r)
		}
	}
}

func fail(w http.ResponseWriter, status int, code string) {
	w.WriteHeader(status)
	_, _ = io.WriteString(w, "<Error><Code>"+code+"</Code><Message>"+code+"</Message></Error>")
}
