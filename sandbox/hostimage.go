package sandbox

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// hostEtc is what programs need from /etc, as patterns. Nothing here describes the host, its users or its services.
var hostEtc = []string{
	"alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d",
	"ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "ca-certificates.conf",
	"pki/ca-trust", "pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf", "crypto-policies", "gnutls",
	"pip.conf", "npmrc", "gemrc",
	"os-release", "debian_version", "localtime", "timezone", "locale.alias", "mime.types", "magic", "protocols", "services",
	"terminfo", "inputrc", "shells", "fonts", "groff", "manpath.config", "xml", "sgml", "ImageMagick-*", "texmf",
	"python3*", "perl", "java-*/*.cfg", "java-*/*.properties", "java-*/security", "maven/m2.conf", "maven/logging", "R",
}

// mirrorSettings are the files above that can hold a password.
var mirrorSettings = []string{"etc/pip.conf", "etc/npmrc", "etc/gemrc"}

// hostImage is an empty root with the host's programs mounted in it. Since those are read-only, pip and npm are set
// to install into HOME.
func hostImage(root, layers string) (*Image, error) {
	image := &Image{ID: HostImage, home: "/root"}
	path := image.home + "/.local/bin:" + defaultPath
	for _, dir := range filepath.SplitList(os.Getenv("PATH") + ":/usr/local/go/bin") {
		if _, err := os.Stat(dir); err == nil && strings.HasPrefix(dir, "/usr/") && !slices.Contains(filepath.SplitList(path), dir) {
			path += ":" + dir
		}
	}
	image.env = []string{"PATH=" + path, "LANG=C.UTF-8", "HOME=" + image.home, "USER=root",
		"PIP_BREAK_SYSTEM_PACKAGES=1", "PIP_ROOT_USER_ACTION=ignore", "NPM_CONFIG_PREFIX=" + image.home + "/.local"}

	top := append(image.essentials(),
		dirEntry(image.home, 0o700), dirEntry("home", 0o755), dirEntry("opt", 0o755), dirEntry("run", 0o755),
		dirEntry("var", 0o755), dirEntry("var/tmp", fs.ModeSticky|0o777),
		entry{path: "var/run", mode: fs.ModeSymlink, data: []byte("../run")},
		entry{path: "etc/mtab", mode: fs.ModeSymlink, data: []byte("../proc/self/mounts")},
		fileEntry("etc/passwd", "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n"),
		fileEntry("etc/group", "root:x:0:\ntty:x:5:\nnogroup:x:65534:\n"),
		fileEntry("etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n"),
	)
	for _, name := range []string{"usr", "bin", "sbin", "lib", "lib32", "lib64", "libx32"} {
		if target, err := os.Readlink(filepath.Join(root, name)); err == nil {
			top = append(top, entry{path: name, mode: fs.ModeSymlink, data: []byte(target)})
		} else if _, err := os.Stat(filepath.Join(root, name)); err == nil {
			top, image.hostDirs = append(top, dirEntry(name, 0o755)), append(image.hostDirs, "/"+name)
		}
	}
	top = append(top, publicEtc(root)...)
	var err error
	image.top, err = top.write(layers)
	return image, err
}

// publicEtc copies the parts of hostEtc that an unprivileged user can read.
func publicEtc(root string) tree {
	var copied tree
	dirs := map[string]bool{"etc": true}
	var add func(name string) bool
	add = func(name string) bool {
		if known, seen := dirs[name]; seen {
			return known
		}
		host := filepath.Join(root, name)
		info, err := os.Lstat(host)
		if err != nil || !add(filepath.Dir(name)) || info.Mode()&0o004 == 0 {
			return false
		}
		e := entry{path: name, mode: info.Mode() & (fs.ModeType | 0o755)}
		switch info.Mode().Type() {
		case fs.ModeDir:
			dirs[name] = info.Mode()&0o001 != 0
		case fs.ModeSymlink:
			target, _ := os.Readlink(host)
			e.data = []byte(target)
		case 0:
			if e.data, err = os.ReadFile(host); slices.Contains(mirrorSettings, name) {
				e.data = withoutCredentials(e.data)
			}
		default:
			return false
		}
		if err == nil {
			copied = append(copied, e)
		}
		return dirs[name]
	}
	for _, pattern := range hostEtc {
		matches, _ := fs.Glob(os.DirFS(root), "etc/"+pattern) // the patterns are well formed
		for _, match := range matches {
			_ = filepath.WalkDir(filepath.Join(root, match), func(host string, _ fs.DirEntry, _ error) error {
				name, _ := filepath.Rel(root, host)
				add(name)
				return nil
			})
		}
	}
	return copied
}

// withoutCredentials drops the user and password from URLs, and the lines that set a token, password or key.
func withoutCredentials(settings []byte) []byte {
	settings = regexp.MustCompile(`://[^/\s]*@`).ReplaceAll(settings, []byte("://"))
	return regexp.MustCompile(`(?im)^[^=\n]*(auth|password|token|secret|key)[^=/\n]*[=:].*\n?`).ReplaceAll(settings, nil)
}
