package sandbox

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/envworker/envworker/internal/durable"
)

const (
	// runRoot is shared by the workers of a host. Sandboxes' root users must be able to pass through it.
	runRoot      = "/run/envworker"
	stateVersion = "1"

	guestBinary = "envworker-guest"
	shimBinary  = "envworker-shim"
)

// stateDir is a locked state directory, and the names that follow from its path.
type stateDir struct {
	root string
	name string // of the containerd namespace and the parent cgroup
	run  string // for what does not outlast a restart of the host
	lock *os.File
}

// RunDirOf returns what RunDir is for the Runtime that has the given state directory.
func RunDirOf(stateDir string) string { return nameStateDir(stateDir).run }

func nameStateDir(root string) *stateDir {
	if resolved, err := filepath.EvalSymlinks(root); err == nil {
		root = resolved
	}
	id := shortHash([]byte(root))
	return &stateDir{root: root, name: "envworker-" + id, run: filepath.Join(runRoot, id)}
}

// ownNames are the directories that a Runtime fills and empties in a state directory.
var ownNames = []string{"containerd", "bin", "layers"}

// isVersioned reports whether a directory is a state directory already. It refuses one that is of another format, and one
// in which another program's files have names that a worker would tidy away.
func isVersioned(root string, reserved []string) (bool, error) {
	present := names(root) // first, since a worker that is starting writes the version before any of these
	found, _ := os.ReadFile(filepath.Join(root, "version"))
	switch version := strings.TrimSpace(string(found)); version {
	case stateVersion:
		return true, nil
	case "":
	default:
		return false, fmt.Errorf("%s has format %.40q, and this build reads format %s: use a newer envworker, or another state_dir", root, version, stateVersion)
	}
	for _, name := range slices.Concat(ownNames, reserved) {
		if slices.Contains(present, name) {
			return false, fmt.Errorf("%s is not a worker's state directory, and a worker would overwrite or delete its %s: "+
				"set state_dir to a directory of its own", root, name)
		}
	}
	return false, nil
}

func lockStateDir(config Config) (_ *stateDir, err error) {
	root := config.StateDir
	if err := os.MkdirAll(root, 0o700); err != nil {
		return nil, fmt.Errorf("make state_dir: %w", err)
	}
	if err := checkIDMappable(root); err != nil {
		return nil, err
	}
	versioned, err := isVersioned(root, config.Reserved)
	if err != nil {
		return nil, err
	}
	d := nameStateDir(root)
	if d.lock, err = os.OpenFile(d.path("lock"), os.O_RDWR|os.O_CREATE, 0o600); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			d.unlock()
		}
	}()
	if unix.Flock(int(d.lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		holder, _ := os.ReadFile(d.path("lock"))
		return nil, fmt.Errorf("%s is in use by process %s: stop that worker, or set another state_dir", root, holder)
	}
	if err := os.WriteFile(d.path("lock"), []byte(strconv.Itoa(os.Getpid())), 0o600); err != nil {
		return nil, err
	}
	if !versioned {
		if err := durable.Write(d.path("version"), []byte(stateVersion+"\n")); err != nil {
			return nil, err
		}
	}
	for _, dir := range []string{runRoot, filepath.Join(runRoot, "ids"), d.run, d.sandboxDir("")} {
		if err := mkdir(dir, 0o711); err != nil {
			return nil, err
		}
	}
	return d, nil
}

func (d *stateDir) unlock() { _ = d.lock.Close() }

func (d *stateDir) path(names ...string) string {
	return filepath.Join(d.root, filepath.Join(names...))
}

func (d *stateDir) sandboxDir(id string) string { return filepath.Join(d.run, "sandboxes", id) }

// checkIDMappable refuses the one common place where layers cannot be used: a container's own root.
func checkIDMappable(dir string) error {
	var stat unix.Statfs_t
	if err := unix.Statfs(dir, &stat); err != nil {
		return fmt.Errorf("%s: %w", dir, err)
	}
	if stat.Type == unix.OVERLAYFS_SUPER_MAGIC {
		return fmt.Errorf("%s is on overlayfs, which cannot hold sandboxes' layers: put it on a volume (docker run -v NAME:%[1]s)", dir)
	}
	return nil
}

// installBinaries copies the guest and the shim to a directory named for their content, so that an upgrade does not
// change them under live sandboxes.
func installBinaries(from, under string) (string, error) {
	if from == "" {
		self, err := os.Executable()
		if err != nil {
			return "", err
		}
		from = filepath.Dir(self)
	}
	var binaries tree
	for _, name := range []string{guestBinary, shimBinary} {
		data, err := os.ReadFile(filepath.Join(from, name))
		if err != nil {
			return "", fmt.Errorf("%w: %s belongs beside envworker (make build or make install puts it there)", err, name)
		}
		binaries = append(binaries, entry{path: name, mode: 0o755, data: data})
	}
	return binaries.write(under)
}

// mkdir makes a directory with exactly that mode, unless it exists.
func mkdir(path string, mode fs.FileMode) error {
	err := os.Mkdir(path, mode)
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return os.Chmod(path, mode)
}

func shortHash(data []byte) string {
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:6])
}

// names lists a directory. One that is missing is empty.
func names(dir string) []string {
	entries, _ := os.ReadDir(dir)
	found := make([]string, len(entries))
	for i, entry := range entries {
		found[i] = entry.Name()
	}
	return found
}
