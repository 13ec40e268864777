package media

import (
	"bytes"
	"compress/zlib"
	"encoding/base64"
	"encoding/binary"
	"flag"
	"hash/crc32"
	"image"
	"image/color"
	"image/gif"
	"image/jpeg"
	"image/png"
	"math/rand/v2"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// Every run tries the same cases, unless it is given -rapid.seed.
var _ = flag.Set("rapid.seed", "1")

func asPNG(img image.Image) []byte {
	var out bytes.Buffer
	_ = (&png.Encoder{CompressionLevel: png.BestSpeed}).Encode(&out, img)
	return out.Bytes()
}

func samples() map[string][]byte {
	img := image.NewGray(image.Rect(0, 0, 9, 9))
	var asJPEG, asGIF bytes.Buffer
	_ = jpeg.Encode(&asJPEG, img, nil)
	_ = gif.Encode(&asGIF, img, nil)
	webp, _ := base64.StdEncoding.DecodeString("UklGRhoAAABXRUJQVlA4TA0AAAAvAAAAEAcQERGIiP4HAA==")
	return map[string][]byte{
		"image/png": asPNG(img), "image/jpeg": asJPEG.Bytes(), "image/gif": asGIF.Bytes(), "image/webp": webp,
		pdfType: []byte("%PDF-1.7\n<</Type/Pages/Kids[3 0 R]/Count 100>> <</Type/Outlines/Count 900>> (/Encrypt)"),
	}
}

func TestWhatFitsIsUnchanged(t *testing.T) {
	for mediaType, data := range samples() {
		block, note, err := Block(data)
		if err != nil || note != "" || block.Source.MediaType != mediaType || !bytes.Equal(block.Source.Data, data) {
			t.Errorf("%s: %+v, %q, %v", mediaType, block, note, err)
		}
	}
}

func TestLargeImagesAreScaled(t *testing.T) {
	stripes := image.NewGray(image.Rect(0, 0, 10_000, 3))
	for x := range 5000 {
		for y := range 3 {
			stripes.SetGray(x, y, color.Gray{Y: 200})
		}
	}
	noise := image.NewNRGBA(image.Rect(0, 0, 1100, 1100))
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise.Pix)
	for src, want := range map[image.Image]image.Point{stripes: {2000, 1}, noise: {1100, 1100}} {
		block, note, err := Block(asPNG(src))
		if err != nil {
			t.Fatal(err)
		}
		img, format, err := image.Decode(bytes.NewReader(block.Source.Data))
		if err != nil || img.Bounds().Size() != want || "image/"+format != block.Source.MediaType || len(block.Source.Data) > maxImageBytes || note == "" {
			t.Fatalf("got a %s of %d bytes, %q, %v", format, len(block.Source.Data), note, err)
		}
		if src == stripes && (img.At(999, 0) != color.RGBA{200, 200, 200, 255} || img.At(1000, 0) != color.RGBA{A: 255}) {
			t.Errorf("the edge is now %v, %v", img.At(999, 0), img.At(1000, 0))
		}
	}
}

func TestRefusals(t *testing.T) {
	bomb := samples()["image/png"]
	binary.BigEndian.PutUint64(bomb[16:], 50_000<<32|50_000)
	binary.BigEndian.PutUint32(bomb[29:], crc32.ChecksumIEEE(bomb[12:29]))
	var objects bytes.Buffer
	z := zlib.NewWriter(&objects)
	_, _ = z.Write([]byte("<< /Count 250 /Kids [ 4 0 R ] /Type /Pages >>"))
	z.Close()
	for want, data := range map[string]string{
		"not a PNG":         "<html>",
		"50000x50000":       string(bomb),
		"cannot be decoded": string(samples()["image/png"][:50]),
		"encrypted":         "%PDF-1.4 trailer << /Encrypt 9 0 R >>",
		"cut short":         "%PDF-1.4\n1 0 obj<</Type/Catalog>>endobj\n2 0 obj<</Length 900>>stream\nBT",
		"101 pages":         "%PDF-1.4 << /Type /Pages /Kids [3 0 R] /Count 101 >>",
		"250 pages":         "%PDF-1.5 << /Type /ObjStm >> stream\r\n" + objects.String(),
		"at most 20 MiB":    "%PDF-" + strings.Repeat(" ", maxPDFBytes),
	} {
		if _, _, err := Block([]byte(data)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if _, _, err := BlockWithin(asPNG(image.NewGray(image.Rect(0, 0, 2100, 2100))), 8<<20); err == nil {
		t.Error("an image was scaled without the memory for it")
	}
}

func TestDamageGivesAnErrorOrASoundImage(t *testing.T) {
	all := samples()
	rapid.Check(t, func(t *rapid.T) {
		data := bytes.Clone(all[rapid.SampledFrom([]string{"image/png", "image/jpeg", "image/gif", "image/webp"}).Draw(t, "type")])
		data[rapid.IntRange(0, len(data)-1).Draw(t, "at")] = rapid.Byte().Draw(t, "byte")
		block, _, err := BlockWithin(data[:len(data)-rapid.IntRange(0, 9).Draw(t, "cut")], 64<<20)
		if err != nil {
			return
		}
		if _, _, err := image.DecodeConfig(bytes.NewReader(block.Source.Data)); err != nil {
			t.Fatal(err)
		}
	})
}
