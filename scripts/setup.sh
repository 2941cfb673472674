# shellcheck shell=bash
# Installs what ./dev's commands need, if it is missing. Sourced by ./dev.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/paged-dev
references=$cache/references
export PIP_ROOT_USER_ACTION=ignore

# PACKAGE, or PACKAGE:PROGRAM where a program from elsewhere on PATH will do.
build_packages=(
    gcc:cc libc6-dev cmake:cmake ninja-build:ninja protobuf-compiler nanopb ca-certificates
    libcurl4-openssl-dev libedit-dev libjansson-dev libjemalloc-dev libnanopb-dev libnghttp2-dev libpcre2-dev
    libsodium-dev libssl-dev libutf8proc-dev libuv1-dev libxxhash-dev
)
test_packages=(curl:curl openssl:openssl pkgconf:pkg-config groff-base:groff)
full_test_packages=(
    buildah:buildah chromium:chromium chromium-driver:chromedriver debootstrap:debootstrap fish:fish git:git zsh:zsh
)
# shellcheck disable=SC2034 # ./dev uses it
fuzz_packages=(clang-14:clang-14 libclang-rt-14-dev)
# Another version of clang-format would lay the code out differently.
lint_packages=(clang-format-14:clang-format-14 clang-tidy-14:clang-tidy-14 shellcheck:shellcheck)

# PyPI's names, each with the leading part of its version.
test_libraries=(
    torch=2 transformers=5 huggingface_hub=1 jinja2=3 numpy=2 openai=2 jsonschema=4 h2=4 prometheus_client=0 pyyaml=6
    pytest=9 pytest-xdist=3 grpcio=1 grpcio-tools=1 grpcio-reflection=1 grpcio-health-checking=1
    compressed-tensors=0
)
lint_libraries=(ruff=0.16 mypy=1 numpy=2)

has() { command -v "$1" >/dev/null; }

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif has sudo; then
        sudo --preserve-env=DEBIAN_FRONTEND,http_proxy,https_proxy "$@"
    else
        die "this needs root or sudo: $*"
    fi
}

apt_is_updated=false
update_apt() {
    # One broken third-party source should not stop us; a package that is really missing fails later.
    $apt_is_updated || as_root apt-get -qq update || say "apt-get update had errors; going on"
    apt_is_updated=true
}

need_packages() {
    local entry missing=()
    if ! has apt-get; then
        say "This is not Debian or Ubuntu: see to the equivalents of ${*%%:*}"
        return
    fi
    for entry; do
        if [[ $entry == *:* ]] && has "${entry#*:}"; then continue; fi
        if [[ $(dpkg-query -W -f '${db:Status-Status}' "${entry%%:*}" 2>/dev/null) == installed* ]]; then continue; fi
        missing+=("${entry%%:*}")
    done
    ((${#missing[@]})) || return 0
    say "Installing ${missing[*]}"
    update_apt
    DEBIAN_FRONTEND=noninteractive as_root apt-get -qq -y -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=0 \
        --no-install-recommends install "${missing[@]}" </dev/null >/dev/null
}

# unpack FOLDER PACKAGE...: the files of the first package that apt knows, in $cache/FOLDER and not installed.
unpack() {
    local folder=$cache/$1 scratch
    shift
    say "Unpacking $1 into $folder"
    scratch=$(mktemp -d)
    if ((EUID == 0)); then chown _apt "$scratch"; fi # apt downloads as that user
    if ! download_one "$scratch" "$@" 2>/dev/null; then
        update_apt
        download_one "$scratch" "$@" || return
    fi
    mkdir -p "$cache"
    rm -rf "$folder" "$folder.new"
    dpkg -x "$scratch"/*.deb "$folder.new" && mv "$folder.new" "$folder" && rm -r "$scratch"
}

download_one() (
    cd "$1" || return
    for package in "${@:2}"; do apt-get -qq download "$package" && return; done
)

# Only the package's C sources are of use, and installing it would bring Node.js.
need_llhttp() {
    [[ ! -f $cache/llhttp/usr/share/llhttp/llhttp.c && ! -f /usr/share/llhttp/llhttp.c ]] && has apt-get || return 0
    unpack llhttp node-llhttp
}

# need_unpacked PROGRAM PACKAGE...: for programs whose package would start a server, or change the system.
need_unpacked() {
    PATH=$PATH:$cache/$1/usr/bin:$cache/$1/usr/sbin
    if has "$1" || ! has apt-get; then return; fi
    unpack "$@" || say "$1 cannot be had, so its tests will be skipped"
}

# Debian has neither.
need_helm_and_compose() {
    PATH=$cache/deploy/bin:$PATH
    if has helm && has docker-compose; then return; fi
    if ! has micromamba; then
        say "Without micromamba, the tests of helm and docker-compose are skipped unless those are on PATH"
        return
    fi
    say "Installing helm and docker-compose into $cache/deploy"
    micromamba create --yes --quiet --prefix "$cache/deploy" --channel conda-forge kubernetes-helm docker-compose \
        </dev/null
}

has_libraries() {
    [[ -x $references/bin/python ]] && "$references/bin/python" -I - "$@" 2>/dev/null <<'EOF'
import sys
from importlib.metadata import version
pins = (pin.split("=") for pin in sys.argv[1:])
sys.exit(not all(version(name).startswith(start + ".") for name, start in pins))
EOF
}

install_with_micromamba() {
    local pin verb=create specs=(python=3.12 pip) add_ons=() from_pypi=() grpc_version
    for pin; do
        case $pin in
        torch=*) specs+=("pytorch=${pin#*=}.*=cpu*") ;;
        grpcio=*) specs+=("$pin.*" grpcurl) ;;
        grpcio-reflection=* | grpcio-health-checking=*) add_ons+=("${pin%=*}") ;;
        # conda-forge's own holds transformers below 5.
        compressed-tensors=*) specs+=(loguru psutil pydantic) from_pypi+=("${pin/=/==}.*") ;;
        *) specs+=("$pin.*") ;;
        esac
    done
    if [[ -d $references/conda-meta ]]; then verb=install; fi
    micromamba $verb --yes --quiet --prefix "$references" --channel conda-forge "${specs[@]}" </dev/null
    if ((${#from_pypi[@]})); then "$references/bin/python" -m pip install --quiet --no-deps "${from_pypi[@]}"; fi
    ((${#add_ons[@]})) || return 0
    # These are pure Python, and not on every conda mirror. They must be no newer than grpcio.
    grpc_version=$("$references/bin/python" -c 'import grpc; print(grpc.__version__)')
    "$references/bin/python" -m pip install --quiet --no-deps "${add_ons[@]/%/<=$grpc_version}"
}

install_with_pip() {
    if [[ ! -x $references/bin/pip ]]; then
        need_packages python3-venv
        /usr/bin/python3 -m venv "$references" # by its path: the first python3 on PATH may be any version
    fi
    local pins=("${@/=/==}")
    "$references/bin/python" -m pip install --quiet "${pins[@]/%/.*}"
}

# micromamba is preferred for its torch without CUDA, which is a tenth the size of PyPI's.
need_libraries() {
    if has_libraries "$@"; then return; fi
    say "Installing ${*%%=*} into $references"
    if has micromamba && [[ ! -f $references/pyvenv.cfg ]]; then
        install_with_micromamba "$@"
    else
        install_with_pip "$@"
    fi
}

set_up_build() {
    local extra=()
    if has nvcc || [[ -x ${CUDA_HOME:-${CUDA_PATH:-/usr/local/cuda}}/bin/nvcc ]]; then extra=(g++:g++); fi
    need_packages "${build_packages[@]}" "${extra[@]}"
    need_llhttp
}

set_up_tests() {
    need_packages "${test_packages[@]}"
    need_unpacked promtool promtool prometheus # older releases have it only in the second
    need_helm_and_compose
    need_libraries "${test_libraries[@]}"
}

set_up_full_tests() {
    need_packages "${full_test_packages[@]}" liblua5.3-0 libopentracing-c-wrapper0 # the last two for HAProxy
    need_unpacked haproxy haproxy
    has prometheus || need_unpacked prometheus prometheus # promtool's package may have brought it
}

set_up_lint() {
    need_packages "${lint_packages[@]}"
    need_libraries "${lint_libraries[@]}"
}
