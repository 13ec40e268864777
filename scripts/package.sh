#!/bin/bash
# Packs the three binaries in BIN as an archive and a .deb in OUT. `make dist` runs it.
set -euo pipefail
umask 022

if [[ $# -ne 4 ]]; then
	echo "usage: $0 VERSION ARCH BIN OUT" >&2
	exit 2
fi
version=$1 arch=$2 bin=$(realpath "$3") out=$(realpath "$4")
cd "$(dirname "$0")/.."
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

# The same commit gives the same bytes.
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
export SOURCE_DATE_EPOCH
binaries=("$bin"/envworker{,-guest,-shim})

name=envworker_${version}_linux_$arch
install -D -m 755 -t "$stage/$name" "${binaries[@]}"
install -m 644 -t "$stage/$name" README.md config.example.yaml deploy/*.service
install -m 600 -t "$stage/$name" deploy/env
tar -C "$stage" --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" -c "$name" | gzip -n >"$out/$name.tar.gz"

# v1.2.0-rc1 becomes 1.2.0~rc1 and v1.2.0-3-gabc 1.2.0+3.gabc, so that dpkg orders them. With no tag, time does.
if [[ $version =~ ^v?[0-9]+\.[0-9] ]]; then
	deb_version=$(sed -E 's/^v//; s/-([0-9]+)-g/+\1.g/; s/-dirty$/+dirty/; s/-/~/g' <<<"$version")
else
	deb_version=0~$(date -u -d "@$SOURCE_DATE_EPOCH" +%Y%m%d%H%M%S).${version//[^A-Za-z0-9.]/.}
fi
root=$stage/deb
install -D -m 755 -t "$root/usr/bin" "${binaries[@]}"
install -D -m 644 -t "$root/usr/lib/systemd/system" deploy/*.service
install -D -m 644 -t "$root/usr/share/doc/envworker" README.md config.example.yaml
install -D -m 644 -t "$root/usr/share/doc/envworker/docs" docs/*.md
install -D -m 600 -t "$root/etc/envworker" deploy/env
size=$(du -sk --apparent-size "$root" | cut -f1)
install -D -m 755 -t "$root/DEBIAN" deploy/debian/{postinst,prerm,postrm}
echo /etc/envworker/env >"$root/DEBIAN/conffiles"
sed "s/@VERSION@/$deb_version/; s/@ARCH@/$arch/; s/@SIZE@/$size/" deploy/debian/control >"$root/DEBIAN/control"
dpkg-deb --root-owner-group -Zgzip --build "$root" "$out/envworker_${version}_$arch.deb" >/dev/null
