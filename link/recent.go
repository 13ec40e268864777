package link

// recentEntries is the least number of entries that a recent keeps.
const recentEntries = 1 << 16

// recent is a map that bounds itself by forgetting its older half. The zero value is empty.
type recent struct{ newer, older map[string]string }

func (r *recent) get(key string) (string, bool) {
	if value, ok := r.newer[key]; ok {
		return value, true
	}
	value, ok := r.older[key]
	return value, ok
}

func (r *recent) set(key, value string) {
	if r.newer == nil || len(r.newer) >= recentEntries {
		r.newer, r.older = map[string]string{}, r.newer
	}
	r.newer[key] = value
}

func (r *recent) delete(key string) {
	delete(r.newer, key)
	delete(r.older, key)
}
