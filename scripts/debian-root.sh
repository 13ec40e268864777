#!/bin/sh
# Writes a small Debian root as the tar file $1, from the mirror and release that this host's apt uses. Tests make their
# images from it, so they need no public registry.
set -eu
out=$1
# shellcheck disable=SC2016 # apt fills these in
set -- $(apt-get indextargets --format '$(REPO_URI) $(CODENAME)' 'Created-By: Packages' 'Component: main' "Codename: $(. /etc/os-release && echo "$VERSION_CODENAME")")
mirror=${1:?apt has no package lists: run apt-get update} release=$2
eval "$(apt-config shell http_proxy Acquire::http::Proxy https_proxy Acquire::https::Proxy)"
export http_proxy https_proxy

root=$(mktemp -d -p /var/tmp)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"
# In a mount namespace of its own, so that no mount outlasts an interruption.
unshare --mount debootstrap --variant=minbase "$release" "$root" "$mirror" >"$root.log" 2>&1 || { tail "$root.log"; exit 1; }
rm -f "$root.log"
(cd "$root" && rm -rf dev/* usr/share/doc usr/share/info usr/share/locale usr/share/man var/cache/apt/* var/lib/apt/lists/*)
echo 'builder:x:1000:1000::/home/builder:/bin/bash' >>"$root/etc/passwd"
echo 'builder:x:1000:' >>"$root/etc/group"
install -d -o 1000 -g 1000 "$root/home/builder"
tar -C "$root" --numeric-owner -cf "$out.new" .
mv "$out.new" "$out"
