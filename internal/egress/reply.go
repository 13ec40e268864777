package egress

import (
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/envworker/envworker/internal/mask"
)

// noEnd stands for the end of a range that has none, and leaves room to add to it.
const noEnd = math.MaxInt64 / 2

var (
	rangePattern        = regexp.MustCompile(`^bytes=(\d{0,18})-(\d{0,18})$`)
	contentRangePattern = regexp.MustCompile(`^bytes (\d{1,18})-(\d{1,18})/(\d{1,18})$`)
)

// A byteRange is what a client asked for: first to last, or else the final suffix bytes. A range could hold a part of
// a secret, which no masker would know. So the server is asked for a margin on both sides, which is masked with the
// rest and then cut off.
type byteRange struct{ first, last, suffix, margin int64 }

func number(digits string) int64 {
	n, _ := strconv.ParseInt(digits, 10, 64) // the patterns let only digits through; none is 0
	return n
}

// prepare changes a request so that its reply can be masked. It returns the range that the client wants, or nil.
func prepare(request *http.Request, masker *mask.Masker) *byteRange {
	header := request.Header
	ends := rangePattern.FindStringSubmatch(header.Get("Range"))
	compress := strings.Contains(header.Get("Accept-Encoding"), "gzip") && ends == nil && request.Method != http.MethodHead
	header.Set("Accept-Encoding", "identity")
	if compress {
		header.Set("Accept-Encoding", "gzip")
	}
	// A server is free to answer with the whole, so that is what a request for several ranges gets.
	header.Del("Range")
	if ends == nil || request.Method != http.MethodGet {
		return nil
	}
	wanted := &byteRange{first: number(ends[1]), last: number(ends[2]), margin: int64(masker.Longest())}
	from := max(wanted.first-wanted.margin, 0)
	switch {
	case ends[1] == "" && wanted.last > 0:
		wanted.suffix, wanted.last = wanted.last, noEnd
		header.Set("Range", fmt.Sprintf("bytes=-%d", wanted.suffix+wanted.margin))
	case ends[1] != "" && ends[2] == "":
		wanted.last = noEnd
		header.Set("Range", fmt.Sprintf("bytes=%d-", from))
	case ends[1] != "" && wanted.first <= wanted.last:
		header.Set("Range", fmt.Sprintf("bytes=%d-%d", from, wanted.last+wanted.margin))
	default:
		return nil
	}
	return wanted
}

// A reply is a response from a host that has secrets, on its way into the sandbox.
type reply struct {
	*http.Response
	masker  *mask.Masker
	gzipped bool
	// Of the masked body, skip bytes are dropped and at most keep are delivered.
	skip, keep int64
}

// newReply refuses a response in which a secret could pass unseen.
func newReply(response *http.Response, masker *mask.Masker, wanted *byteRange) (*reply, error) {
	r := &reply{Response: response, masker: masker, keep: noEnd}
	partial := r.StatusCode == http.StatusPartialContent || r.Header.Get("Content-Range") != "" && r.StatusCode == http.StatusOK && wanted != nil
	switch encoding := strings.ToLower(strings.Join(r.Header["Content-Encoding"], ",")); {
	case r.StatusCode < http.StatusOK:
		return nil, errors.New("the server switched to a protocol that cannot be checked for secrets")
	case encoding == "" || encoding == "identity" || r.Body == http.NoBody:
	case (encoding == "gzip" || encoding == "x-gzip") && !partial:
		r.gzipped = true
		r.Header.Del("Content-Encoding")
		r.Header.Del("Content-Length")
	default:
		return nil, errors.New("the reply is compressed in a way that was not asked for, and cannot be checked for secrets")
	}
	if partial {
		return r, r.narrow(wanted)
	}
	return r, nil
}

// narrow cuts the margins off a partial reply.
func (r *reply) narrow(wanted *byteRange) error {
	unusable := errors.New("the reply is a part that was not asked for, and cannot be checked for secrets")
	got := contentRangePattern.FindStringSubmatch(r.Header.Get("Content-Range"))
	if wanted == nil || got == nil {
		return unusable
	}
	from, to, size := number(got[1]), number(got[2]), number(got[3])
	first, last := wanted.first, min(wanted.last, size-1)
	if wanted.suffix > 0 {
		first = max(size-wanted.suffix, 0)
	}
	if to < size-1 {
		last = min(last, to-wanted.margin) // a server may send less than it was asked for
	}
	switch {
	case first >= size:
		r.StatusCode, r.keep = http.StatusRequestedRangeNotSatisfiable, 0
		r.Header.Set("Content-Range", fmt.Sprintf("bytes */%d", size))
	case from > max(first-wanted.margin, 0) || last < first:
		return unusable
	default:
		r.StatusCode, r.skip, r.keep = http.StatusPartialContent, first-from, last-first+1
		r.Header.Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", first, last, size))
	}
	r.Header.Set("Content-Length", strconv.FormatInt(r.keep, 10))
	// These would be digests of the wider part.
	r.Header.Del("Content-Md5")
	r.Header.Del("Content-Digest")
	return nil
}

// deliver writes the reply as it arrives, masked.
func (r *reply) deliver(w http.ResponseWriter, moved *atomic.Int64) error {
	dropHopHeaders(r.Header)
	w.Header()["Content-Type"] = nil // or net/http guesses one
	r.copyHeader(w.Header(), "", r.Header)
	for name := range r.Trailer {
		w.Header().Add("Trailer", r.masker.String(strings.ToLower(name)))
	}
	w.WriteHeader(r.StatusCode)
	flush := func() { _ = http.NewResponseController(w).Flush() } // a failure shows in the next write
	if r.ContentLength < 0 {
		flush()
	}

	var body io.Reader = r.Body
	if r.gzipped {
		var err error
		if body, err = gzip.NewReader(body); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
	masked := r.masker.Writer(&window{counter{w, moved}, r.skip, r.keep})
	if err := errors.Join(pump(masked, body, flush)); err != nil {
		return err
	}
	r.copyHeader(w.Header(), http.TrailerPrefix, r.Trailer)
	return masked.Close()
}

func (r *reply) copyHeader(to http.Header, prefix string, from http.Header) {
	for name, values := range from {
		if lower := strings.ToLower(name); r.masker.String(lower) != lower {
			continue
		}
		for _, value := range values {
			to[prefix+name] = append(to[prefix+name], r.masker.String(value))
		}
	}
}

// window passes on keep bytes after the first skip, and drops the rest.
type window struct {
	to         io.Writer
	skip, keep int64
}

func (w *window) Write(p []byte) (int, error) {
	start := min(w.skip, int64(len(p)))
	n := min(w.keep, int64(len(p))-start)
	w.skip, w.keep = w.skip-start, w.keep-n
	_, err := w.to.Write(p[start : start+n])
	return len(p), err
}
