// Package mask hides secrets in text and in streams, as they are and in the encodings that servers echo them in.
package mask

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"html"
	"net/url"
	"slices"
	"strings"
)

const (
	// Hidden is what String puts in a secret's place.
	Hidden = "[secret]"
	// MinLength is the length of the shortest secret that is masked. Shorter ones occur by chance in any text.
	MinLength = 4

	maxStride = 16
)

// Masker finds a fixed set of secrets. It is safe for concurrent use, and a nil one finds nothing.
type Masker struct {
	forms   [][]byte
	longest int
	// A search looks only at every stride-th group of four bytes. Whichever falls in a form starts within its first
	// stride bytes, and samples holds a bit for the hash of each of those.
	stride  int
	samples [1 << 10]uint64
	// inside holds the bytes that a stream must take for part of a secret. It has the usual characters of tokens
	// whatever the secrets are, so that what a Writer holds back says next to nothing about them.
	inside [256]bool
}

// New returns a Masker for the secrets.
func New(secrets []string) *Masker {
	var forms []string
	for _, secret := range secrets {
		if len(secret) >= MinLength {
			forms = append(forms, encodings(secret)...)
		}
		if token := credential(secret); len(token) >= MinLength {
			forms = append(forms, encodings(token)...)
		}
	}
	slices.Sort(forms)
	m := &Masker{stride: maxStride}
	for _, form := range slices.Compact(forms) {
		if len(form) >= MinLength {
			m.forms = append(m.forms, []byte(form))
			m.longest, m.stride = max(m.longest, len(form)), min(m.stride, len(form)-MinLength+1)
		}
	}
	for _, form := range m.forms {
		for i := range m.stride {
			word, bit := sample(form[i:])
			m.samples[word] |= bit
		}
	}
	const usual = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/=-_%"
	for _, b := range []byte(usual + strings.Join(forms, "")) {
		m.inside[b] = true
	}
	return m
}

// credential returns what follows the scheme in a secret such as "Bearer abc", since a server may echo that alone.
func credential(secret string) string {
	if scheme, rest, _ := strings.Cut(secret, " "); slices.Contains([]string{"bearer", "basic", "token"}, strings.ToLower(scheme)) {
		return strings.TrimSpace(rest)
	}
	return ""
}

func encodings(secret string) []string {
	quoted, _ := json.Marshal(secret) // a string always marshals
	inJSON := string(quoted[1 : len(quoted)-1])
	plainJSON := strings.NewReplacer(`\u003c`, "<", `\u003e`, ">", `\u0026`, "&").Replace(inJSON)
	inQuery, inHex := url.QueryEscape(secret), hex.EncodeToString([]byte(secret))
	percent := strings.ReplaceAll(inQuery, "+", "%20")
	forms := []string{
		secret, strings.ToLower(secret), strings.ToUpper(secret),
		inJSON, plainJSON, strings.ReplaceAll(plainJSON, "/", `\/`), html.EscapeString(secret),
		inQuery, percent, strings.ReplaceAll(percent, "%2F", "/"), url.PathEscape(secret),
		inHex, strings.ToUpper(inHex),
	}
	escape := func(text string) {
		for _, escaper := range escapers {
			forms = append(forms, escaper.Replace(text))
		}
	}
	escape(secret)
	for _, encoding := range []*base64.Encoding{base64.StdEncoding, base64.URLEncoding} {
		forms = append(forms, encoding.EncodeToString([]byte(secret)))
		// In longer text, such as user:password, a secret starts at any of three offsets in a group. These are the
		// characters that its neighbours do not change.
		for offset := range 3 {
			encoded := encoding.EncodeToString(append(make([]byte, offset), secret...))
			core := encoded[(offset*8+5)/6 : (offset+len(secret))*8/6]
			forms = append(forms, core, url.QueryEscape(core), strings.ReplaceAll(core, "/", `\/`))
			escape(core)
		}
	}
	return forms
}

// Longest returns the length in bytes of the longest text that m masks.
func (m *Masker) Longest() int {
	if m == nil {
		return 0
	}
	return m.longest
}

type span struct{ start, end int }

// sample returns the place in Masker.samples for the first four bytes of text.
func sample(text []byte) (word uint32, bit uint64) {
	hash := binary.LittleEndian.Uint32(text) * 2654435761 >> 16 // Knuth's multiplier
	return hash / 64, 1 << (hash % 64)
}

// find returns every place where a secret stands, overlapping ones too, in no order.
func (m *Masker) find(text []byte) []span {
	if m == nil {
		return nil
	}
	var spans []span
	for at := m.stride - 1; at+MinLength <= len(text); at += m.stride {
		if word, bit := sample(text[at:]); m.samples[word]&bit == 0 {
			continue
		}
		for _, form := range m.forms {
			end := min(at+len(form), len(text))
			for start := at - m.stride + 1; start <= at; start++ {
				i := bytes.Index(text[start:end], form)
				if i < 0 {
					break
				}
				start += i
				spans = append(spans, span{start, start + len(form)})
			}
		}
	}
	return spans
}

// String returns s with Hidden in the place of each secret.
func (m *Masker) String(s string) string {
	spans := m.find([]byte(s))
	if len(spans) == 0 {
		return s
	}
	slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	var out strings.Builder
	done := 0
	for _, found := range spans {
		if found.start >= done {
			out.WriteString(s[done:found.start])
			out.WriteString(Hidden)
		}
		done = max(done, found.end)
	}
	out.WriteString(s[done:])
	return out.String()
}
