package mcpbridge

import (
	"cmp"
	"fmt"
	"os"
	"os/user"
	"strconv"
	"strings"
	"syscall"
)

const nobody = 65534

// account is whom a server's command runs as.
type account struct {
	name       string
	home       string              // empty if it has none
	credential *syscall.Credential // nil for the worker's own
}

// lookUpAccount takes a name, a UID or UID:GID. Only root can change user, so anyone else runs servers as themselves.
func lookUpAccount(name string) (account, error) {
	if os.Geteuid() != 0 {
		return account{}, nil
	} else if name == "" {
		return account{name: "nobody", credential: &syscall.Credential{Uid: nobody, Gid: nobody}}, nil
	}
	a := account{name: name}
	owner, group, _ := strings.Cut(name, ":")
	ids := []string{owner, cmp.Or(group, owner)}
	known, err := user.Lookup(owner)
	if err != nil {
		known, err = user.LookupId(owner)
	}
	if err == nil {
		others, _ := known.GroupIds() // without them it has fewer rights, not more
		ids = append([]string{known.Uid, cmp.Or(group, known.Gid)}, others...)
		if info, err := os.Stat(known.HomeDir); err == nil && info.IsDir() {
			a.home = known.HomeDir
		}
	}
	numbers := make([]uint32, len(ids))
	for i, id := range ids {
		n, err := strconv.ParseUint(id, 10, 32)
		if err != nil {
			return account{}, fmt.Errorf("there is no user %q on this host; give a user's name, or UID:GID", name)
		}
		numbers[i] = uint32(n)
	}
	a.credential = &syscall.Credential{Uid: numbers[0], Gid: numbers[1], Groups: numbers[2:]}
	return a, nil
}

// hint is for an error that may come of having dropped root.
func (a account) hint() string {
	if a.credential == nil || a.credential.Uid == 0 {
		return ""
	}
	return fmt.Sprintf(" (it runs as the user %s, who must be able to reach its files: move them, or set its user)", a.name)
}
