package mask

import "io"

// Writer masks a stream. It writes a * for each byte of a secret, so lengths and offsets stay true.
type Writer struct {
	masker *Masker
	to     io.Writer
	// raw is what is held back, as it came, and masked is the same bytes as they will go out.
	raw, masked []byte
}

// Writer returns a Writer that passes the masked stream on. The caller must Close it to send the last bytes.
func (m *Masker) Writer(to io.Writer) *Writer {
	return &Writer{masker: m, to: to}
}

// Write passes p on at once, but for an unfinished word at its end. That is held back whether or not it starts like a
// secret: otherwise a peer that can have its guesses echoed would learn the secret a byte at a time.
func (w *Writer) Write(p []byte) (int, error) {
	w.raw, w.masked = append(w.raw, p...), append(w.masked, p...)
	for _, found := range w.masker.find(w.raw) {
		for i := found.start; i < found.end; i++ {
			w.masked[i] = '*'
		}
	}
	ready := len(w.raw)
	for ready > 0 && len(w.raw)-ready < w.masker.Longest()-1 && w.masker.inside[w.raw[ready-1]] {
		ready--
	}
	return len(p), w.send(ready)
}

// Close sends what is held back. Do not call it for a stream that was cut short, which may end in half a secret.
func (w *Writer) Close() error { return w.send(len(w.raw)) }

func (w *Writer) send(n int) error {
	if n == 0 {
		return nil
	}
	_, err := w.to.Write(w.masked[:n])
	w.raw, w.masked = append(w.raw[:0], w.raw[n:]...), append(w.masked[:0], w.masked[n:]...)
	return err
}
