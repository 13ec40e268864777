#!/bin/bash
# Makes the Debian systems that the deployment tests use, so that the tests need no registry and no network.
#   deploy-systems.sh base DIR   DIR/base.tar, a stand-in for debian:trixie-slim with a mirror of the Dockerfile's packages
#   deploy-systems.sh vm DIR     DIR/vm.ext4 and DIR/vmlinuz, Debian 12 with its stock kernel, systemd, runc, crun and Docker
set -euo pipefail

if [[ $# -ne 2 || ! $1 =~ ^(base|vm)$ ]]; then
	echo "usage: $0 base|vm DIR" >&2
	exit 2
fi
# In a mount namespace of its own, no mount can be left behind.
if [[ -z ${UNSHARED:-} ]]; then
	UNSHARED=1 exec unshare --mount "$0" "$@"
fi

repo=$(dirname "$(realpath "$0")")/..
mkdir -p "$2"
out=$(realpath "$2")
root=$(mktemp -d "$out/root.XXXXXX")
trap 'umount --recursive "$root"; rmdir "$root"' EXIT
mount -t tmpfs -o mode=755,size=4g tmpfs "$root"

inside() { chroot "$root" env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive INITRD=No "$@"; }

bootstrap() {
	debootstrap --variant=minbase "$1" "$root" >/dev/null
	printf '#!/bin/sh\nexit 101\n' | install -m 755 /dev/stdin "$root/usr/sbin/policy-rc.d" # start no service
	inside apt-get -qq update
	inside apt-get clean
}

base() {
	bootstrap trixie
	local packages
	packages=$(sed -n '/^ARG PACKAGES=/,/"$/p' "$repo/Dockerfile" | tr -d '\\\n' | cut -d'"' -f2)
	# shellcheck disable=SC2086 # a list
	inside apt-get -qq install --download-only --no-install-recommends $packages systemd # for systemd-analyze
	mkdir "$root/srv/mirror"
	mv "$root"/var/cache/apt/archives/*.deb "$root/srv/mirror"
	(cd "$root/srv/mirror" && dpkg-scanpackages . >Packages)
	echo 'deb [trusted=yes] file:/srv/mirror ./' >"$root/etc/apt/sources.list"
	printf 'force-unsafe-io\n' >"$root/etc/dpkg/dpkg.cfg.d/quick"
	rm -rf "$root"/var/lib/apt/lists/* "$root"/var/cache/apt/*.bin "$root"/usr/share/{doc,man,locale}/*
	tar -C "$root" -cf "$out/base.tar.new" .
	mv "$out/base.tar.new" "$out/base.tar"
}

vm() {
	bootstrap bookworm
	mount -t proc proc "$root/proc"
	inside apt-get -qq install --no-install-recommends linux-image-cloud-amd64 systemd systemd-sysv udev dbus kmod \
		runc crun e2fsprogs docker.io apparmor iptables iproute2 procps ca-certificates curl git python3 ripgrep >/dev/null
	inside systemctl disable docker.service docker.socket containerd.service # the tests start their own
	inside apt-get clean
	umount "$root/proc"
	rm "$root/usr/sbin/policy-rc.d"
	echo vm >"$root/etc/hostname"
	echo '127.0.0.1 localhost vm' >"$root/etc/hosts"
	: >"$root/etc/resolv.conf"
	cp "$root"/boot/vmlinuz-* "$out/vmlinuz"
	rm -f "$out/vm.ext4.new"
	mkfs.ext4 -q -d "$root" "$out/vm.ext4.new" 32G
	mv "$out/vm.ext4.new" "$out/vm.ext4"
}

"$1"
