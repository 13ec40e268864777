package config

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/url"
	"strings"

	"github.com/minio/minio-go/v7/pkg/s3utils"

	"github.com/envworker/envworker/internal/store"
)

// WorkspaceStore names the bucket through which a session's files follow it between workers.
type WorkspaceStore struct {
	Endpoint  string `yaml:"endpoint"`
	Bucket    string `yaml:"bucket"`
	Prefix    string `yaml:"prefix"`
	Region    string `yaml:"region"`
	AccessKey Secret `yaml:"access_key"`
	SecretKey Secret `yaml:"secret_key"`
	IAMRole   bool   `yaml:"iam_role"`
	PlainHTTP bool   `yaml:"plain_http"`
	TLS       TLS    `yaml:"tls"`
}

func (w *WorkspaceStore) check() error {
	if *w == (WorkspaceStore{}) {
		return nil
	}
	if _, err := w.endpoint(); err != nil {
		return err
	}
	if err := s3utils.CheckValidBucketName(w.Bucket); err != nil {
		return fmt.Errorf("bucket: %q is not a bucket's name, such as agent-workspaces: %w", w.Bucket, err)
	}
	if prefix := strings.Trim(w.Prefix, "/"); prefix != "" && !fs.ValidPath(prefix) {
		return fmt.Errorf("prefix: %q is not a plain path, such as envworker/prod", w.Prefix)
	}
	if w.AccessKey.IsSet() == w.IAMRole || w.SecretKey.IsSet() == w.IAMRole {
		return errors.New("give either access_key and secret_key, or iam_role: true")
	}
	return nil
}

func (w *WorkspaceStore) endpoint() (*url.URL, error) {
	u, err := url.Parse(w.Endpoint)
	if err != nil || u.Scheme != "https" && u.Scheme != "http" || u.Hostname() == "" ||
		u.User != nil || strings.Trim(u.Path, "/") != "" || u.RawQuery != "" {
		return nil, errors.New("endpoint must be a server's URL with no bucket or credentials in it, such as https://s3.us-east-1.amazonaws.com")
	}
	if host := u.Hostname(); u.Scheme == "http" && !w.PlainHTTP && host != "localhost" && !net.ParseIP(host).IsLoopback() {
		return nil, errors.New("endpoint: http would send sessions' files in the clear; use https, or set plain_http: true")
	}
	return u, nil
}

// Store returns nil if there is no store. Its keys are read at each use.
func (w WorkspaceStore) Store() (*store.Config, error) {
	if w.Bucket == "" {
		return nil, nil
	}
	endpoint, err := w.endpoint()
	if err != nil {
		return nil, err
	}
	settings, err := w.TLS.Load()
	if err != nil {
		return nil, fmt.Errorf("workspace_store.tls: %w", err)
	}
	config := &store.Config{Endpoint: endpoint, Bucket: w.Bucket, Prefix: strings.Trim(w.Prefix, "/"), Region: w.Region, TLS: settings}
	if !w.IAMRole {
		config.Keys = func() (string, string, error) {
			access, accessErr := w.AccessKey.Read()
			secret, secretErr := w.SecretKey.Read()
			return access, secret, cmp.Or(accessErr, secretErr)
		}
	}
	return config, nil
}
