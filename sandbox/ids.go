package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
)

const (
	idsPerSandbox = 1 << 16
	// Ranges lie above what /etc/subuid hands out, and within what systemd sets aside for containers.
	firstHostID = 0x3000_0000
	idRanges    = 1 << 14
)

// idRange is the host ID of a sandbox's root, for users and groups alike.
type idRange uint32

// leaseIDs takes a range that no other sandbox on this host has. The lease is a link to the sandbox's directory, and
// making it is atomic. The choice is random, since workers in separate containers do not see each other's leases.
func leaseIDs(sandboxDir string) (idRange, error) {
	start := rand.N(idRanges)
	for i := range idRanges {
		ids := idRange(firstHostID + (start+i)%idRanges*idsPerSandbox)
		if err := os.Symlink(sandboxDir, ids.lease()); !errors.Is(err, fs.ErrExist) {
			return ids, err
		}
	}
	return 0, fmt.Errorf("all %d user ID ranges of this host are in use", idRanges)
}

func (r idRange) lease() string { return filepath.Join(runRoot, "ids", strconv.Itoa(int(r))) }

// release gives the range up, if that sandbox has it.
func (r idRange) release(sandboxDir string) error {
	if holder, _ := os.Readlink(r.lease()); holder != sandboxDir {
		return nil
	}
	return os.Remove(r.lease())
}

// leasedIDs maps the IDs of a state directory's sandboxes to their ranges.
func (d *stateDir) leasedIDs() map[string]idRange {
	leased := map[string]idRange{}
	for _, name := range names(filepath.Join(runRoot, "ids")) {
		first, _ := strconv.Atoi(name)
		if holder, _ := os.Readlink(idRange(first).lease()); filepath.Dir(holder) == d.sandboxDir("") {
			leased[filepath.Base(holder)] = idRange(first)
		}
	}
	return leased
}
