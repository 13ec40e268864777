package standin

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"maps"
	"net/http"
	"path"
	"slices"
	"strings"
	"unicode"
)

const maxMemoryBytes = 102_400

// Store is a memory store. Paths in it start with a slash.
type Store struct {
	ID        string
	MountPath string

	service  *Service
	name     string
	memories map[string]*memory // by path; guarded by Service.mu
	sorted   []string           // its paths, or nil after one has come or gone
}

type memory struct{ id, path, content string }

// NewStore adds a memory store with contents by path.
func (s *Service) NewStore(name string, contents map[string]string) *Store {
	s.mu.Lock()
	defer s.mu.Unlock()
	store := &Store{ID: s.newIDLocked("memstore"), MountPath: "/mnt/memory/" + name, service: s, name: name, memories: map[string]*memory{}}
	s.stores[store.ID] = store
	for path, content := range contents {
		store.putLocked(path, content)
	}
	return store
}

// Put plays someone else writing a memory.
func (s *Store) Put(path, content string) {
	s.service.mu.Lock()
	defer s.service.mu.Unlock()
	s.putLocked(path, content)
}

// Remove plays someone else deleting a memory.
func (s *Store) Remove(path string) {
	s.service.mu.Lock()
	defer s.service.mu.Unlock()
	s.removeLocked(path)
}

func (s *Store) removeLocked(path string) {
	delete(s.memories, path)
	s.sorted = nil
}

// Contents returns every memory by path.
func (s *Store) Contents() map[string]string {
	s.service.mu.Lock()
	defer s.service.mu.Unlock()
	contents := map[string]string{}
	for path, m := range s.memories {
		contents[path] = m.content
	}
	return contents
}

func (s *Store) putLocked(path, content string) *memory {
	if s.memories[path] == nil {
		s.memories[path] = &memory{id: s.service.newIDLocked("mem"), path: path}
		s.sorted = nil
	}
	s.memories[path].content = content
	return s.memories[path]
}

func (s *Store) resource(access string) object {
	return object{"type": "memory_store", "memory_store_id": s.ID, "access": access, "mount_path": s.MountPath, "name": s.name}
}

func (m *memory) sha() string {
	sum := sha256.Sum256([]byte(m.content))
	return hex.EncodeToString(sum[:])
}

func (s *Store) json(m *memory, full bool) object {
	body := object{
		"type": "memory", "id": m.id, "path": m.path, "content": nil, "content_sha256": m.sha(),
		"content_size_bytes": len(m.content), "memory_store_id": s.ID, "memory_version_id": "memver_" + m.sha()[:12],
	}
	if full {
		body["content"] = m.content
	}
	return body
}

func (s *Service) withStore(handle func(*Store, *request) reply) handler {
	return func(r *request) reply {
		if r.token == nil || r.token.item.session == nil {
			return refuse(http.StatusForbidden, "Memory needs a session's token")
		}
		store, spec := s.stores[r.PathValue("id")], r.token.item.session.spec
		if slices.Contains(spec.Stores, store) || slices.Contains(spec.ReadOnlyStores, store) && r.Method == http.MethodGet {
			return handle(store, r)
		}
		return refuse(http.StatusForbidden, "The session does not have this access to the store")
	}
}

func (s *Store) list(r *request) reply {
	full, most := r.URL.Query().Get("view") == "full", 100
	if full {
		most = 20
	}
	if s.sorted == nil {
		s.sorted = slices.Sorted(maps.Keys(s.memories))
	}
	answer := page(r, s.sorted, most)
	if body := answer.body.(object); answer.status == http.StatusOK {
		memories := []object{}
		for _, path := range body["data"].([]string) {
			memories = append(memories, s.json(s.memories[path], full))
		}
		body["data"] = memories
	}
	return answer
}

type memoryWrite struct {
	Path         string
	Content      *string
	Precondition struct {
		SHA string `json:"content_sha256"`
	}
}

func decodeWrite(r *request) (write memoryWrite, valid bool) {
	err := json.Unmarshal(r.body, &write)
	return write, err == nil && write.Content != nil && len(*write.Content) <= maxMemoryBytes
}

func (s *Store) create(r *request) reply {
	write, valid := decodeWrite(r)
	if !valid {
		return refuse(http.StatusBadRequest, "content: must be text of at most 102400 bytes")
	}
	if !path.IsAbs(write.Path) || path.Clean(write.Path) != write.Path || len(write.Path) > 1024 ||
		strings.Count(write.Path, "/") > 20 || strings.ContainsFunc(write.Path, unicode.IsControl) {
		return refuse(http.StatusBadRequest, "path: not a valid memory path")
	}
	for taken := range s.memories {
		if strings.HasPrefix(taken+"/", write.Path+"/") || strings.HasPrefix(write.Path, taken+"/") {
			return refuseAs(http.StatusConflict, object{"type": "memory_path_conflict_error", "message": "The path is taken"})
		}
	}
	return ok(s.json(s.putLocked(write.Path, *write.Content), false))
}

// find returns the request's memory, if its content has the expected digest, or else the refusal.
func (s *Store) find(r *request, expected string) (*memory, reply) {
	for _, m := range s.memories {
		if m.id != r.PathValue("memory") {
			continue
		}
		if expected != "" && expected != m.sha() {
			return nil, refuseAs(http.StatusConflict, object{"type": "memory_precondition_failed_error", "message": "The content has changed"})
		}
		return m, reply{}
	}
	return nil, refuse(http.StatusNotFound, "Memory not found")
}

func (s *Store) get(r *request) reply {
	m, refusal := s.find(r, "")
	if m == nil {
		return refusal
	}
	return ok(s.json(m, r.URL.Query().Get("view") != "basic"))
}

func (s *Store) update(r *request) reply {
	write, valid := decodeWrite(r)
	if !valid {
		return refuse(http.StatusBadRequest, "content: must be text of at most 102400 bytes")
	}
	m, refusal := s.find(r, write.Precondition.SHA)
	if m == nil {
		return refusal
	}
	m.content = *write.Content
	return ok(s.json(m, false))
}

func (s *Store) remove(r *request) reply {
	m, refusal := s.find(r, r.URL.Query().Get("expected_content_sha256"))
	if m == nil {
		return refusal
	}
	s.removeLocked(m.path)
	return ok(object{"type": "memory_deleted", "id": m.id})
}
