package standin

import (
	"archive/zip"
	"bytes"
	"net/http"
	"strings"
)

// Skill is a skill with its versions. Sessions refer to its latest one.
type Skill struct {
	ID string

	service *Service
	name    string
	latest  string            // guarded by Service.mu
	zips    map[string][]byte // by version ID; guarded by Service.mu
}

// NewSkill adds a skill. See Publish for files.
func (s *Service) NewSkill(name string, files map[string]string) *Skill {
	s.mu.Lock()
	skill := &Skill{ID: s.newIDLocked("skill"), service: s, name: name, zips: map[string][]byte{}}
	s.skills[skill.ID] = skill
	s.mu.Unlock()
	skill.Publish(files)
	return skill
}

// Publish makes a new latest version from contents by relative path. A file that starts with #! is executable.
func (k *Skill) Publish(files map[string]string) {
	var archive bytes.Buffer // writes to it cannot fail
	w := zip.NewWriter(&archive)
	for path, content := range files {
		header := &zip.FileHeader{Name: k.name + "/" + path, Method: zip.Deflate}
		header.SetMode(0o644)
		if strings.HasPrefix(content, "#!") {
			header.SetMode(0o755)
		}
		file, _ := w.CreateHeader(header)
		_, _ = file.Write([]byte(content))
	}
	_ = w.Close()

	k.service.mu.Lock()
	defer k.service.mu.Unlock()
	k.latest = k.service.newIDLocked("skillver")
	k.zips[k.latest] = archive.Bytes()
}

func skillReferences(skills []*Skill) []object {
	references := []object{}
	for _, skill := range skills {
		references = append(references, object{"type": "custom", "skill_id": skill.ID, "version": "latest"})
	}
	return references
}

func (s *Service) getSkill(r *request) reply {
	skill, version := s.skills[r.PathValue("id")], r.PathValue("version")
	if skill != nil && version == "latest" {
		version = skill.latest
	}
	if skill == nil || skill.zips[version] == nil {
		return refuse(http.StatusNotFound, "Skill version not found")
	}
	return ok(object{"type": "skill_version", "id": version, "skill_id": skill.ID, "name": skill.name})
}

func (s *Service) downloadSkill(r *request) reply {
	skill := s.skills[r.PathValue("id")]
	if skill == nil || skill.zips[r.PathValue("version")] == nil {
		return refuse(http.StatusNotFound, "Skill version not found")
	}
	archive := skill.zips[r.PathValue("version")]
	return reply{write: func(w http.ResponseWriter) {
		w.Header().Set("Content-Type", "application/zip")
		_, _ = w.Write(archive)
	}}
}
