#!/bin/sh
# Prints a pattern for `go test -run` that matches the tests in the given files.
set -eu
names=$(sed -En 's/^func (Test\w+)\(.*/\1/p' "$@" </dev/null)
echo "^($(echo "${names:?no tests in $*}" | paste -sd'|'))\$"
