package media

import (
	"bytes"
	"image"
	"image/png"
	"slices"
	"testing"
)

func TestDamagedOptionalChunksAreDropped(t *testing.T) {
	var sound bytes.Buffer
	if err := png.Encode(&sound, image.NewGray(image.Rect(0, 0, 3, 3))); err != nil {
		t.Fatal(err)
	}
	const afterHeader = 33
	profile := []byte("\x00\x00\x00\x02iCCPxxBAD!")
	block, _, err := Block(slices.Concat(sound.Bytes()[:afterHeader], profile, profile, sound.Bytes()[afterHeader:]))
	if err != nil || !bytes.Equal(block.Source.Data, sound.Bytes()) {
		t.Errorf("got %v, %v; want the image without the chunks", block.Source, err)
	}
}
