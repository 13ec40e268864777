package sandbox

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/mount"
	rootfs "github.com/containerd/continuity/fs"
	"github.com/containerd/errdefs"
	"github.com/moby/sys/user"
	"github.com/opencontainers/image-spec/identity"

	"github.com/envworker/envworker/internal/guestwire"
	"github.com/envworker/envworker/tools"
)

const (
	// HostImage names the image that is made from the host's own programs.
	HostImage = "host"

	snapshotter = "overlayfs"
	// pinPrefix and a digest name an image whatever becomes of its tag.
	pinPrefix = "envworker.local/pinned@"
)

// ErrUnknownImage means that no image here has an ID, as after a move to another state directory or containerd.
var ErrUnknownImage = errors.New("it is not on this host")

// Image is a root file system that is ready to run.
type Image struct {
	// ID is the digest, or HostImage. Runtime.Image takes it too.
	ID string

	top            string   // our own layer, with what every sandbox needs
	layers         []string // the image's, topmost first
	hostDirs       []string // mounted from the host
	env            []string
	uid, gid       uint32
	groups         []uint32
	home           string
	fillsWorkspace bool // the image has files there
}

// Image prepares HostImage, the archive at an absolute path, an image that a registry has, or the one with an ID.
func (r *Runtime) Image(ctx context.Context, name string, pull PullOptions) (*Image, error) {
	if name == HostImage {
		r.images.Lock()
		defer r.images.Unlock()
		return hostImage("/", r.path("layers"))
	}
	image, err := r.ociImage(ctx, name, pull)
	if err != nil {
		return nil, fmt.Errorf("image %s: %w", name, err)
	}
	return image, nil
}

func (r *Runtime) ociImage(ctx context.Context, name string, pull PullOptions) (*Image, error) {
	leased, release, err := r.client.WithLease(ctx)
	if err != nil {
		return nil, err
	}
	defer func() {
		ctx, cancel := detached(ctx)
		defer cancel()
		_ = release(ctx) // it also expires
	}()
	var stored containerd.Image
	switch {
	case strings.HasPrefix(name, "sha256:"):
		if stored, err = r.client.GetImage(leased, pinPrefix+name); errdefs.IsNotFound(err) {
			err = ErrUnknownImage
		}
	case filepath.IsAbs(name):
		stored, err = r.importArchive(leased, name)
	default:
		stored, err = r.pull(leased, name, pull)
	}
	if err != nil {
		return nil, err
	}
	r.images.Lock()
	defer r.images.Unlock()
	image := &Image{ID: stored.Target().Digest.String()}
	_, err = r.client.ImageService().Create(leased, images.Image{Name: pinPrefix + image.ID, Target: stored.Target()})
	if err != nil && !errdefs.IsAlreadyExists(err) {
		return nil, err
	}
	return image, r.unpack(leased, stored, image)
}

func (r *Runtime) unpack(ctx context.Context, stored containerd.Image, image *Image) error {
	if err := stored.Unpack(ctx, snapshotter); err != nil {
		return fmt.Errorf("unpack it: %w (containerd's root directory must not be on overlayfs: put it on a volume)", err)
	}
	spec, err := stored.Spec(ctx)
	if err != nil {
		return err
	}
	snapshots, view := r.client.SnapshotService(snapshotter), "view-"+rand.Text()
	mounts, err := snapshots.View(ctx, view, identity.ChainID(spec.RootFS.DiffIDs).String())
	if err != nil {
		return err
	}
	defer func() {
		ctx, cancel := detached(ctx)
		defer cancel()
		_ = snapshots.Remove(ctx, view) // it also goes with the lease
	}()
	image.layers = []string{mounts[0].Source}
	for _, option := range mounts[0].Options {
		if dirs, found := strings.CutPrefix(option, "lowerdir="); found {
			image.layers = strings.Split(dirs, ":")
		}
	}
	if _, err := os.Stat(image.layers[0]); err != nil {
		return fmt.Errorf("%w: this worker must see containerd's root directory, at the same path", err)
	}
	if err := checkIDMappable(image.layers[0]); err != nil {
		return err
	}
	// In the run directory, a purge finds the mount if this process dies now.
	root := filepath.Join(r.run, view)
	if err := os.Mkdir(root, 0o700); err != nil {
		return err
	}
	defer os.Remove(root)
	if err := mount.All(mounts, root); err != nil {
		return err
	}
	top, err := image.inspect(root, spec.Config.User, spec.Config.Env)
	if err = errors.Join(err, mount.UnmountAll(root, syscall.MNT_DETACH)); err != nil {
		return err
	}
	image.top, err = top.write(r.path("layers"))
	return err
}

// inspect learns the user and the variables from a mounted image, and returns the layer to put on top of it.
func (i *Image) inspect(root, userSpec string, env []string) (tree, error) {
	resolve := func(name string) string {
		resolved, _ := rootfs.RootPath(root, name) // a loop of links gives "", which does not exist
		return resolved
	}
	regular := func(name string) string {
		if info, err := os.Stat(resolve(name)); err != nil || !info.Mode().IsRegular() {
			return ""
		}
		return resolve(name)
	}
	if regular("/bin/bash") == "" {
		return nil, errors.New("it has no /bin/bash: install bash in it, or use another image")
	}
	account, err := user.GetExecUserPath(userSpec, &user.ExecUser{}, regular("/etc/passwd"), regular("/etc/group"))
	if err != nil {
		return nil, fmt.Errorf("its USER: %w", err)
	}
	if slices.Max(append([]int{account.Uid, account.Gid}, account.Sgids...)) >= idsPerSandbox {
		return nil, fmt.Errorf("its USER %s has a user or group ID above %d", userSpec, idsPerSandbox-1)
	}
	i.uid, i.gid = uint32(account.Uid), uint32(account.Gid)
	for _, group := range account.Sgids {
		i.groups = append(i.groups, uint32(group))
	}
	i.fillsWorkspace = len(names(resolve(tools.Workspace))) > 0

	top := i.essentials()
	i.home = account.Home
	for _, variable := range env {
		if home, found := strings.CutPrefix(variable, "HOME="); found {
			i.home = home
		}
	}
	if info, err := os.Stat(resolve(i.home)); err != nil || path.Dir(i.home) == i.home || i.uid != 0 && info.Sys().(*syscall.Stat_t).Uid != i.uid {
		i.home = "/home/agent"
		top = append(top, dirEntry("home", 0o755), i.ownedDir(i.home))
	}
	i.env = slices.Concat([]string{"PATH=" + defaultPath, "LANG=C.UTF-8"}, env, []string{"HOME=" + i.home})
	return top, nil
}

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// essentials is what containerd does not supply: names for the sandbox itself, mount points (which could not be made
// on a full disk) and the directories that tools write to.
func (i *Image) essentials() tree {
	return tree{
		dirEntry("etc", 0o755),
		fileEntry("etc/hostname", hostname+"\n"),
		fileEntry("etc/hosts", "127.0.0.1 localhost\n127.0.1.1 "+hostname+"\n::1 localhost ip6-localhost\n"),
		fileEntry("etc/resolv.conf", "nameserver "+guestwire.Nameserver+"\n"),
		dirEntry("proc", 0o755), dirEntry("dev", 0o755), dirEntry("sys", 0o755), dirEntry(SharedPath, 0o755),
		dirEntry("tmp", fs.ModeSticky|0o777),
		i.ownedDir(tools.Workspace),
		dirEntry("mnt", 0o755), i.ownedDir("mnt/memory"), i.ownedDir(path.Dir(tools.SpillDir)), i.ownedDir(tools.SpillDir),
	}
}

func (i *Image) ownedDir(name string) entry {
	return entry{path: name, mode: fs.ModeDir | 0o755, uid: int(i.uid), gid: int(i.gid)}
}
