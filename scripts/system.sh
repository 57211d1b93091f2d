# shellcheck shell=sh
# Finding and installing programs. Sourced by scripts/test and .ci/run.

fail() {
    echo "error: $*" >&2
    exit 1
}

has() {
    command -v "$1" >/dev/null
}

as_root() {
    if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo "$@"; fi
}

# Installs the first of the named packages that the system's package manager has.
install_any() {
    echo "Installing $1" >&2
    if has apt-get; then
        # One unreachable source fails the update, though the others may have the package.
        as_root apt-get update -qq || true
    fi
    for package in "$@"; do
        if install_package "$package"; then return 0; fi
    done
    return 1
}

install_package() {
    if has apt-get; then
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$1"
    elif has dnf; then
        as_root dnf install -y "$1"
    elif has pacman; then
        as_root pacman -S --needed --noconfirm "$1"
    elif has apk; then
        as_root apk add --no-cache "$1"
    elif has brew; then
        brew install "$1"
    else
        return 1
    fi
}
