package media

import (
	"encoding/binary"
	"hash/crc32"
	"slices"
)

// mendPNG drops optional chunks, such as a colour profile, whose checksums are wrong. Viewers pass over them, so
// such files are common, but strict decoders refuse the whole image.
func mendPNG(data []byte) []byte {
	const signature, framing, optional = 8, 12, 0x20
	var mended []byte
	kept := 0 // data before this has been copied or dropped
	for at := signature; at+framing <= len(data); {
		size := int64(binary.BigEndian.Uint32(data[at:])) + framing
		if size > int64(len(data)-at) {
			break
		}
		chunk := data[at : at+int(size)]
		if chunk[4]&optional != 0 && crc32.ChecksumIEEE(chunk[4:size-4]) != binary.BigEndian.Uint32(chunk[size-4:]) {
			mended, kept = append(mended, data[kept:at]...), at+len(chunk)
		}
		at += len(chunk)
	}
	if kept == 0 {
		return data
	}
	return slices.Concat(mended, data[kept:])
}
