package media

import (
	"bytes"
	"fmt"
	"image"
	"image/color"
	"image/draw"
	_ "image/gif" // registers its decoder
	"image/jpeg"
	"image/png"
	"sync"

	_ "golang.org/x/image/webp" // registers its decoder

	"github.com/envworker/envworker/tools"
)

const (
	// maxImageBytes is 5 MB as base64.
	maxImageBytes = 3_750_000
	// maxSide is the API's limit once a conversation holds more than 20 images.
	maxSide = 2000
)

// decoding lets one image at a time use the memory.
var decoding sync.Mutex

func fitImage(mediaType string, data []byte, memory int64) (tools.Block, string, error) {
	const damaged = "the image cannot be decoded (%w); make it again, or convert it to PNG"
	if mediaType == "image/png" {
		data = mendPNG(data)
	}
	config, _, err := image.DecodeConfig(bytes.NewReader(data))
	if err != nil {
		return tools.Block{}, "", fmt.Errorf(damaged, err)
	}
	size := image.Pt(config.Width, config.Height)
	if size.X < 1 || size.Y < 1 {
		return tools.Block{}, "", fmt.Errorf("the image is empty (%dx%d pixels)", size.X, size.Y)
	}
	fits := len(data) <= maxImageBytes && max(size.X, size.Y) <= maxSide
	if memoryNeeded(mediaType, data, config) > float64(memory) {
		if fits {
			return tools.MediaBlock(mediaType, data), "", nil
		}
		return tools.Block{}, "", fmt.Errorf("the image is too large for a model, and to scale down here (%dx%d pixels, %d bytes); "+
			"crop or resize it to at most %d pixels a side", size.X, size.Y, len(data), maxSide)
	}
	decoding.Lock()
	defer decoding.Unlock()
	// Even one that fits is decoded, since the API refuses a damaged image.
	whole, _, err := image.Decode(bytes.NewReader(data))
	if err != nil {
		return tools.Block{}, "", fmt.Errorf(damaged, err)
	}
	if fits {
		return tools.MediaBlock(mediaType, data), "", nil
	}
	small := shrink(whole)
	block, err := encode(small, mediaType != "image/jpeg")
	note := fmt.Sprintf("The image (%dx%d pixels, %d bytes) was scaled down to fit a model's limits, and is shown at %dx%d.",
		size.X, size.Y, len(data), small.Rect.Dx(), small.Rect.Dy())
	return block, note, err
}

// memoryNeeded estimates, from the header alone, what decoding and scaling would allocate.
func memoryNeeded(mediaType string, data []byte, config image.Config) float64 {
	const pngInterlace = 28 // the offset of that flag
	perPixel := 4.0
	switch config.ColorModel {
	case color.GrayModel:
		perPixel = 1
	case color.RGBA64Model, color.NRGBA64Model, color.Gray16Model, color.CMYKModel:
		perPixel = 8
	}
	switch {
	case mediaType == "image/jpeg" && bytes.Contains(data, []byte("\xff\xc2\x00")): // progressive: every coefficient is kept
		perPixel *= 4
	case mediaType == "image/webp", mediaType == "image/png" && data[pngInterlace] != 0:
		perPixel *= 2
	}
	width, height := float64(config.Width), float64(config.Height)
	const rowBuffers, scaled = 24, 4
	return width*height*perPixel + width*rowBuffers + min(width, maxSide)*min(height, maxSide)*scaled + maxImageBytes
}

// shrink fits src in a square of maxSide, by averaging the pixels that fall on each new one. It works a row at a
// time: the scalers of x/image/draw would take 32 bytes for each pixel of a half-scaled copy.
func shrink(src image.Image) *image.RGBA {
	from := src.Bounds()
	long := max(from.Dx(), from.Dy(), maxSide)
	width, height := max(from.Dx()*maxSide/long, 1), max(from.Dy()*maxSide/long, 1)
	dst := image.NewRGBA(image.Rect(0, 0, width, height))
	row := image.NewRGBA(image.Rect(0, 0, from.Dx(), 1))
	sums := make([]int, len(row.Pix))
	for y := range height {
		clear(sums)
		top, bottom := y*from.Dy()/height, (y+1)*from.Dy()/height
		for line := top; line < bottom; line++ {
			draw.Draw(row, row.Rect, src, from.Min.Add(image.Pt(0, line)), draw.Src)
			for i, value := range row.Pix {
				sums[i] += int(value)
			}
		}
		for x := range width {
			left, right := x*from.Dx()/width, (x+1)*from.Dx()/width
			for channel := range 4 {
				sum := 0
				for column := left; column < right; column++ {
					sum += sums[4*column+channel]
				}
				dst.Pix[dst.PixOffset(x, y)+channel] = uint8(sum / ((right - left) * (bottom - top)))
			}
		}
	}
	return dst
}

// encode tries PNG if lossless is set, which keeps text sharp, and then ever coarser JPEG.
func encode(img *image.RGBA, lossless bool) (tools.Block, error) {
	var out bytes.Buffer
	if lossless {
		if err := (&png.Encoder{CompressionLevel: png.BestSpeed}).Encode(&out, img); err == nil && out.Len() <= maxImageBytes {
			return tools.MediaBlock("image/png", out.Bytes()), nil
		}
	}
	for i := 0; i < len(img.Pix); i += 4 { // JPEG has no transparency, so the image goes on white
		pixel := img.Pix[i : i+4]
		white := 255 - pixel[3]
		pixel[0], pixel[1], pixel[2], pixel[3] = pixel[0]+white, pixel[1]+white, pixel[2]+white, 255
	}
	for quality := 85; quality > 0; quality -= 25 {
		out.Reset()
		if err := jpeg.Encode(&out, img, &jpeg.Options{Quality: quality}); err == nil && out.Len() <= maxImageBytes {
			return tools.MediaBlock("image/jpeg", out.Bytes()), nil
		}
	}
	return tools.Block{}, fmt.Errorf("the image cannot be compressed to %d bytes; resize it", maxImageBytes)
}
