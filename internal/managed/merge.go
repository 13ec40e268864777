package managed

import (
	"iter"
	"maps"
	"path"
	"slices"
)

// version is a memory as the service had it.
type version struct {
	ID     string `json:"id,omitempty"`
	Digest string `json:"digest,omitempty"`
	// Sent is the digest of an upload that may have been saved without our hearing of it.
	Sent string `json:"sent,omitempty"`
}

// merge is what it takes to make a folder and its store the same, as sorted names.
type merge struct {
	upload, deleteRemote  []string
	download, deleteLocal []string
	// setAside has the files whose changes lose to the store's. They are also in deleteLocal.
	setAside []string
}

// planMerge compares both sides with base, which is how they were when they last agreed, and notes in base where they
// agree now. A change on one side is copied to the other. A change wins over a deletion, and the store wins a conflict.
func planMerge(base map[string]version, local map[string]string, remote map[string]version) merge {
	var m merge
	// Only names on which the three differ need sorting, and they are few.
	var names []string
	for _, side := range []iter.Seq[string]{maps.Keys(base), maps.Keys(local), maps.Keys(remote)} {
		for name := range side {
			if v := base[name]; v != remote[name] || v.Digest != local[name] {
				names = append(names, name)
			}
		}
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		was, here, there := base[name].Digest, local[name], remote[name].Digest
		if there != "" && there == base[name].Sent {
			was = there
		}
		switch {
		case there == "" && (here == "" || here != was):
			delete(base, name)
		case there == here || there == was:
			base[name] = remote[name]
		}
		switch {
		case here == there:
		case here == "" && there == was:
			m.deleteRemote = append(m.deleteRemote, name)
		case here == was && there == "":
			m.deleteLocal = append(m.deleteLocal, name)
		case here == was || here == "":
			m.download = append(m.download, name)
		case there == was || there == "":
			m.upload = append(m.upload, name)
		default:
			m.setAside, m.download = append(m.setAside, name), append(m.download, name)
		}
	}

	// One side may have made a file where the other has made a directory.
	const file, directory = 1, 2
	coming := map[string]int{}
	for _, name := range m.download {
		coming[name] = file
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			coming[dir] = directory
		}
	}
	m.upload = slices.DeleteFunc(m.upload, func(name string) bool {
		clashes := coming[name] == directory
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			clashes = clashes || coming[dir] == file
		}
		if clashes {
			m.setAside = append(m.setAside, name)
		}
		return clashes
	})
	m.deleteLocal = append(m.deleteLocal, m.setAside...)
	for _, name := range m.deleteLocal {
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			if coming[dir] == file {
				m.deleteLocal, coming[dir] = append(m.deleteLocal, dir), 0
			}
		}
	}
	return m
}
