// Package durable writes the worker's own small files so that a crash cannot tear them.
package durable

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
)

// Replace leaves a private file with its old content or the new, whenever the process dies. It does not wait for the disk.
func Replace(path string, data []byte) error {
	if err := os.WriteFile(path+".new", data, 0o600); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

// Sync waits until the files or directories, and their names, are on disk.
func Sync(paths ...string) error {
	all := slices.Clone(paths)
	for _, path := range paths {
		if dir := filepath.Dir(path); !slices.Contains(all, dir) {
			all = append(all, dir)
		}
	}
	for _, name := range all {
		file, err := os.Open(name)
		if err != nil {
			return err
		}
		if err := errors.Join(file.Sync(), file.Close()); err != nil {
			return err
		}
	}
	return nil
}

// Write is Replace for a file that must also outlast a crash of the host.
func Write(path string, data []byte) error {
	if err := errors.Join(os.WriteFile(path+".new", data, 0o600), Sync(path+".new")); err != nil {
		return err
	}
	if err := os.Rename(path+".new", path); err != nil {
		return err
	}
	return Sync(path)
}
