package rig

import (
	"archive/tar"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/crypto/bcrypt"
	"golang.org/x/sys/unix"
	"oras.land/oras-go/v2"
	"oras.land/oras-go/v2/content/oci"
	"oras.land/oras-go/v2/registry/remote"
	"oras.land/oras-go/v2/registry/remote/auth"
)

// DebianImage returns the path of an image archive made from debootstrap's minimal Debian. It has the user builder, and
// sets FROM_IMAGE=yes.
func DebianImage(t T, user string) string {
	t.Helper()
	layer, err := os.ReadFile(Root(".cache", "debian.tar"))
	if err != nil {
		t.Fatalf("%v: run make .cache/debian.tar", err)
	}
	return Image(t, ocispec.ImageConfig{User: user, Env: []string{"FROM_IMAGE=yes"}}, layer)
}

// Image returns the path of an OCI archive with the given layers, which are plain tar files, lowest first.
func Image(t T, config ocispec.ImageConfig, layers ...[]byte) string {
	t.Helper()
	file, err := os.Create(filepath.Join(TempDir(t), "image.tar"))
	Check(t, err)
	defer file.Close()
	archive := tar.NewWriter(file)
	add := func(name string, data []byte) {
		Check(t, archive.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(data))}))
		_, err := archive.Write(data)
		Check(t, err)
	}
	blob := func(mediaType string, data []byte) ocispec.Descriptor {
		sum := digest.FromBytes(data)
		add("blobs/sha256/"+sum.Encoded(), data)
		return ocispec.Descriptor{MediaType: mediaType, Digest: sum, Size: int64(len(data))}
	}
	version := specs.Versioned{SchemaVersion: 2}
	manifest := ocispec.Manifest{Versioned: version, MediaType: ocispec.MediaTypeImageManifest}
	image := ocispec.Image{OS: "linux", Architecture: runtime.GOARCH, Config: config, RootFS: ocispec.RootFS{Type: "layers"}}
	for _, layer := range layers {
		added := blob(ocispec.MediaTypeImageLayer, layer)
		manifest.Layers, image.RootFS.DiffIDs = append(manifest.Layers, added), append(image.RootFS.DiffIDs, added.Digest)
	}
	manifest.Config = blob(ocispec.MediaTypeImageConfig, encode(t, image))
	top := blob(manifest.MediaType, encode(t, manifest))
	top.Annotations = map[string]string{ocispec.AnnotationRefName: "latest"}
	add(ocispec.ImageIndexFile, encode(t, ocispec.Index{Versioned: version, Manifests: []ocispec.Descriptor{top}}))
	add(ocispec.ImageLayoutFile, encode(t, ocispec.ImageLayout{Version: ocispec.ImageLayoutVersion}))
	Check(t, archive.Close())
	return file.Name()
}

func encode[V any](t T, value V) []byte {
	data, err := json.Marshal(value)
	Check(t, err)
	return data
}

// FreeAddress returns a loopback address that nothing listens on. The port stays bound until the test ends, so the
// kernel gives it to nobody else, but a server that sets SO_REUSEADDR, as Go's do, can listen there.
func FreeAddress(t T) string {
	t.Helper()
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	Check(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	Check(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1))
	Check(t, unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	bound, err := unix.Getsockname(fd)
	Check(t, err)
	return fmt.Sprint("127.0.0.1:", bound.(*unix.SockaddrInet4).Port)
}

// Registry is Debian's docker-registry on a loopback port. It needs a password.
type Registry struct {
	*Process
	Host, Username, Password string
}

// NewRegistry starts a registry.
func NewRegistry(t T) *Registry {
	t.Helper()
	dir, r := TempDir(t), &Registry{Host: FreeAddress(t), Username: "agents", Password: "made-up:pass/word"}
	hash, err := bcrypt.GenerateFromPassword([]byte(r.Password), bcrypt.MinCost)
	Check(t, err)
	Check(t, os.WriteFile(filepath.Join(dir, "htpasswd"), fmt.Appendf(nil, "%s:%s\n", r.Username, hash), 0o600))
	Check(t, os.WriteFile(filepath.Join(dir, "config.yml"), fmt.Appendf(nil, `version: 0.1
storage: {filesystem: {rootdirectory: %[1]s/data}}
auth: {htpasswd: {realm: test, path: %[1]s/htpasswd}}
http: {addr: "%[2]s"}
`, dir, r.Host), 0o600))
	r.Process = Start(t, exec.Command("docker-registry", "serve", filepath.Join(dir, "config.yml")))
	r.Await("listening on")
	return r
}

// Push uploads an archive that Image made, and returns its reference.
func (r *Registry) Push(archive, repository string) string {
	r.t.Helper()
	source, err := oci.NewFromTar(context.Background(), archive)
	Check(r.t, err)
	target, err := remote.NewRepository(r.Host + "/" + repository)
	Check(r.t, err)
	target.PlainHTTP = true
	target.Client = &auth.Client{Cache: auth.NewCache(), Credential: auth.StaticCredential(r.Host, auth.Credential{Username: r.Username, Password: r.Password})}
	_, err = oras.Copy(context.Background(), source, "latest", target, "latest", oras.DefaultCopyOptions)
	Check(r.t, err)
	return r.Host + "/" + repository + ":latest"
}
