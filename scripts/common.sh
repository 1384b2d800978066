# shellcheck shell=bash
# Shared by the scripts in this folder.

# Outside the checkout, so that a fresh clone reuses the downloads.
cache=${FERRYBUS_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ferrybus}

fail() {
  echo "error: $*" >&2
  exit 1
}

# macOS allows 256 open files, and the brokers and the suite need thousands.
if [[ $(ulimit -S -n) != unlimited ]] && (($(ulimit -S -n) < 8192)); then
  ulimit -S -n 8192 2>/dev/null || ulimit -S -n "$(ulimit -H -n)"
fi

# Whether a conda-forge package is in the cache, or can be put there.
has_conda_package() {
  [[ -e $cache/conda/${1/=/-}/.complete ]] || command -v micromamba >/dev/null
}

# Puts a pinned conda-forge package on PATH, installing it into the cache first.
use_conda_package() {
  local package=$1 prefix=$cache/conda/${1/=/-}
  if [[ ! -e $prefix/.complete ]]; then
    has_conda_package "$package" ||
      fail "$package is needed: install micromamba, and this script will fetch it from conda-forge"
    echo "installing $package" >&2
    rm -rf "$prefix"
    micromamba create --quiet --yes --prefix "$prefix" --override-channels -c conda-forge "$package" >&2 ||
      fail "micromamba could not install $package"
    touch "$prefix/.complete"
  fi
  PATH=$prefix/bin:$PATH
}

# Whether the first number like 1.2 that a command prints is at least $1.
prints_version() {
  local said least=$1
  said=$("${@:2}" 2>&1) && [[ $said =~ ([0-9]+)\.([0-9]+) ]] &&
    ((BASH_REMATCH[1] * 1000 + 10#${BASH_REMATCH[2]} >= ${least%.*} * 1000 + ${least#*.}))
}

# Whether the machine's own copy of a tool will do. A command that exists may be a stub, or too old.
is_usable() {
  case $1 in
    # macOS has `java` and `javac` even with no JDK.
    java) javac --release 17 -version >/dev/null 2>&1 && java -version >/dev/null 2>&1 ;;
    mvn) is_usable java && prints_version 3.6 mvn --version ;;
    # From this version on, Go fetches the newer toolchain that a module asks for.
    go) prints_version 1.21 go version ;;
    node) prints_version 20.11 node --version && command -v npm >/dev/null ;;
    python3) python3 -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ;;
    # LibreSSL has the same name, and lacks options that the certificates need.
    openssl) [[ $(openssl version 2>/dev/null) == 'OpenSSL '[3-9]* ]] ;;
    shellcheck) prints_version 0.9 shellcheck --version ;;
    *) return 1 ;;
  esac
}

# Prints the conda-forge package that has a tool. Any other name is a package already.
package_of() {
  case $1 in
    java) echo openjdk=17 ;;
    mvn) echo maven=3.9 ;;
    go) echo go=1.26 ;;
    node) echo nodejs=22 ;;
    python3) echo python=3.12 ;;
    openssl) echo openssl=3 ;;
    shellcheck) echo shellcheck=0.10 ;;
    *) echo "$1" ;;
  esac
}

# Prints the packages of those tools that are neither usable nor to be had. It installs nothing.
lacking() {
  local tool
  for tool; do
    is_usable "$tool" || has_conda_package "$(package_of "$tool")" || package_of "$tool"
  done
}

# Uses the machine's own copy of each tool, or else takes it from conda-forge.
need() {
  local tool
  for tool; do
    is_usable "$tool" || use_conda_package "$(package_of "$tool")"
  done
}

# Makes a Python environment in FOLDER. The other arguments go to `pip install`.
make_venv() {
  need python3
  python3 -m venv --clear "$1"
  "$1/bin/pip" install --quiet --disable-pip-version-check "${@:2}" >&2
}
