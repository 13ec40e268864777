package sandbox

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	remoteerrors "github.com/containerd/containerd/v2/core/remotes/errors"
	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/distribution/reference"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"oras.land/oras-go/v2/registry/remote/credentials"
)

// refreshTimeout is how long a registry has to say whether an image that is here already has changed.
const refreshTimeout = 5 * time.Second

// PullOptions says how to reach registries.
type PullOptions struct {
	// Registries is keyed by host, with the port if there is one. Other credentials come from Docker's config file.
	Registries map[string]Registry
	// Progress, if set, is told several times a second how many bytes of an image have arrived, and last with done.
	Progress func(image string, arrived, total int64, done bool)
}

// Registry holds the settings of one registry.
type Registry struct {
	// Mirrors are hosts to try first.
	Mirrors            []string
	Username, Password string
	PlainHTTP          bool
	TLS                *tls.Config
}

// pull fetches what a reference names now. If the registry cannot say, the copy that is here serves.
func (r *Runtime) pull(ctx context.Context, name string, options PullOptions) (containerd.Image, error) {
	ref, err := reference.ParseDockerRef(name)
	if err != nil {
		return nil, fmt.Errorf("it is not host, the path of an archive or an image reference: %w", err)
	}
	resolver := docker.NewResolver(docker.ResolverOptions{Hosts: options.hosts(ctx)})
	if local, err := r.client.GetImage(ctx, ref.String()); err == nil {
		if _, fixed := ref.(reference.Digested); fixed {
			return local, nil
		}
		asking, cancel := context.WithTimeout(ctx, refreshTimeout)
		defer cancel()
		_, current, err := resolver.Resolve(asking, ref.String())
		if err != nil {
			r.log.Warn("the registry did not answer, so the local copy of the image is used", "image", name, "error", err)
		}
		if err != nil || current.Digest == local.Target().Digest {
			return local, nil
		}
	}

	r.log.Info("pulling", "image", name)
	seen, stop := r.watchPull(ctx, name, options.Progress)
	defer stop()
	image, err := r.client.Pull(ctx, ref.String(), containerd.WithResolver(resolver), containerd.WithImageHandler(seen),
		containerd.WithPullUnpack, containerd.WithPullSnapshotter(snapshotter))
	status, _ := errors.AsType[remoteerrors.ErrUnexpectedStatus](err)
	if _, unknownCA := errors.AsType[*tls.CertificateVerificationError](err); unknownCA {
		return nil, fmt.Errorf("%w: set tls.ca_file under registries.%q", err, reference.Domain(ref))
	}
	if errors.Is(err, docker.ErrInvalidAuthorization) || status.StatusCode == http.StatusUnauthorized || status.StatusCode == http.StatusForbidden {
		return nil, fmt.Errorf("%w: set username and password under registries.%q, or run docker login as this user", err, reference.Domain(ref))
	}
	return image, err
}

func (o PullOptions) hosts(ctx context.Context) docker.RegistryHosts {
	var mu sync.Mutex
	known := map[string][]docker.RegistryHost{} // an authorizer remembers its tokens
	return func(name string) ([]docker.RegistryHost, error) {
		mu.Lock()
		defer mu.Unlock()
		if known[name] == nil {
			for _, host := range append(slices.Clone(o.Registries[name].Mirrors), name) {
				known[name] = append(known[name], o.host(ctx, host))
			}
		}
		return known[name], nil
	}
}

func (o PullOptions) host(ctx context.Context, name string) docker.RegistryHost {
	registry := o.Registries[name]
	transport := docker.DefaultHTTPTransport(registry.TLS.Clone())
	client := &http.Client{Transport: transport}
	address, _ := docker.DefaultHost(name) // never fails
	host := docker.RegistryHost{Client: client, Host: address, Scheme: "https", Path: "/v2",
		Capabilities: docker.HostCapabilityPull | docker.HostCapabilityResolve}
	if registry.PlainHTTP {
		host.Scheme = "http"
	} else if isLoopback(name) {
		client.Transport = docker.NewHTTPFallback(transport)
	}
	host.Authorizer = docker.NewDockerAuthorizer(docker.WithAuthClient(client), docker.WithAuthCreds(func(asking string) (string, string, error) {
		if asking != address { // a redirect
			return "", "", nil
		}
		if registry.Username != "" {
			return registry.Username, registry.Password, nil
		}
		return dockerCredentials(ctx, name)
	}))
	return host
}

func isLoopback(host string) bool {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	return host == "localhost" || net.ParseIP(host).IsLoopback()
}

// dockerCredentials reads what docker login stored. A token comes as a password without a user.
func dockerCredentials(ctx context.Context, host string) (username, password string, err error) {
	if os.Getenv("DOCKER_CONFIG") == "" && os.Getenv("HOME") == "" {
		return "", "", nil
	}
	store, err := credentials.NewStoreFromDocker(credentials.StoreOptions{})
	if err != nil {
		return "", "", fmt.Errorf("read Docker's credentials: %w", err)
	}
	found, err := store.Get(ctx, credentials.ServerAddressFromRegistry(host))
	if found.RefreshToken != "" {
		return "", found.RefreshToken, err
	}
	return found.Username, found.Password, err
}

// watchPull reports progress on the layers that the returned handler is shown, until stop.
func (r *Runtime) watchPull(ctx context.Context, name string, progress func(string, int64, int64, bool)) (_ images.Handler, stop func()) {
	var layers sync.Map // digest to descriptor
	seen := images.HandlerFunc(func(_ context.Context, blob ocispec.Descriptor) ([]ocispec.Descriptor, error) {
		if images.IsManifestType(blob.MediaType) || images.IsIndexType(blob.MediaType) {
			return nil, nil
		}
		layers.Store(blob.Digest, blob)
		return nil, nil
	})
	if progress == nil {
		return seen, func() {}
	}
	report := func(done bool) {
		var arrived, total int64
		store := r.client.ContentStore()
		active, _ := store.ListStatuses(ctx) // progress is only for show
		for _, value := range layers.Range {
			blob := value.(ocispec.Descriptor)
			total += blob.Size
			if _, err := store.Info(ctx, blob.Digest); err == nil {
				arrived += blob.Size
				continue
			}
			for _, status := range active {
				if strings.HasSuffix(status.Ref, blob.Digest.String()) {
					arrived += status.Offset
				}
			}
		}
		progress(name, arrived, total, done)
	}
	quit, ended := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(ended)
		for {
			select {
			case <-quit:
				report(true)
				return
			case <-time.After(100 * time.Millisecond):
				report(false)
			}
		}
	}()
	return seen, func() { close(quit); <-ended }
}

// importArchive loads an archive from docker save or in the OCI layout, unless that same file is loaded already.
func (r *Runtime) importArchive(ctx context.Context, path string) (containerd.Image, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	name := "envworker.local/archive:" + shortHash(fmt.Append(nil, path, info.Size(), info.ModTime().UnixNano()))
	if local, err := r.client.GetImage(ctx, name); err == nil {
		return local, nil
	}
	r.log.Info("importing", "image", path)
	archive, err := compression.DecompressStream(file)
	if err != nil {
		return nil, err
	}
	defer archive.Close()
	imported, err := r.client.Import(ctx, archive, containerd.WithIndexName(name), containerd.WithSkipMissing())
	if err != nil {
		return nil, fmt.Errorf("it is not an archive from docker save or in the OCI layout: %w", err)
	}
	tagged := slices.DeleteFunc(imported, func(image images.Image) bool { return image.Name == name })
	if i := slices.IndexFunc(tagged, func(image images.Image) bool { return image.Target.Digest != tagged[0].Target.Digest }); i >= 0 {
		return nil, errors.Join(fmt.Errorf("it holds both %s and %s: save one image alone", tagged[0].Name, tagged[i].Name),
			r.client.ImageService().Delete(ctx, name))
	}
	return r.client.GetImage(ctx, name)
}
