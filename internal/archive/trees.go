package archive

import (
	"context"
	"io"
	"io/fs"
	"os"
	"path"
)

// Trees are some trees of files that move as one.
type Trees struct {
	Root  string
	Names []string // relative to Root
	// Leave picks the entries that belong where they are. They and what is in them are neither packed nor removed.
	Leave func(name string, info fs.FileInfo) bool
}

func (t Trees) leaves(name string, info fs.FileInfo) bool {
	return t.Leave != nil && t.Leave(name, info)
}

// Restore empties the trees, as far as it may, and unpacks what Pack wrote. So a file that was deleted before the
// packing does not come back, and a Restore that failed can be done again.
func (t Trees) Restore(ctx context.Context, r io.Reader) error {
	root, err := os.OpenRoot(t.Root)
	if err != nil {
		return err
	}
	defer root.Close()
	for _, name := range t.Names {
		if info, err := root.Lstat(name); err == nil && info.IsDir() && !t.leaves(name, info) {
			t.empty(ctx, root, name, name, info)
		}
	}
	return Unpack(ctx, r, t.Root)
}

// empty removes what is in the directory base of parent. What stays is reported if it is in the archive's way.
func (t Trees) empty(ctx context.Context, parent *os.Root, base, name string, info fs.FileInfo) {
	defer lend(parent, base, info, 0o700)()
	dir, err := parent.OpenRoot(base)
	if err != nil {
		return
	}
	defer dir.Close()
	children, _ := list(dir)
	for _, child := range children {
		info, err := dir.Lstat(child)
		if err != nil || ctx.Err() != nil || t.leaves(path.Join(name, child), info) {
			continue
		}
		if info.IsDir() {
			t.empty(ctx, dir, child, path.Join(name, child), info)
		}
		_ = dir.Remove(child)
	}
}
