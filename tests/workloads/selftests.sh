# shellcheck shell=sh
# Builds the kernel's selftests from the tree $LINUX into $ROOT/selftests.
# Those left out need root, huge pages, NUMA, or a driver that is only for tests.
tests=$LINUX/tools/testing/selftests
mkdir -p "$ROOT/selftests"

# The tree's copies for tools spare a run of `make headers`. They lack only the numbers of calls.
build() {
	source=$1 && shift
	gcc -O1 -w -static -pthread -D_GNU_SOURCE= -U_FORTIFY_SOURCE -D__NR_mseal=462 \
		-I. -I"$LINUX" -I"$tests" -I"$tests/futex/include" -isystem "$LINUX/tools/include/uapi" \
		-idirafter "$ROOT/usr/include" "$source" "$@" -lm
}

for source in "$tests"/futex/functional/*.c; do
	build "$source" -o "$ROOT/selftests/$(basename "$source" .c)"
done

: >local_config.h
build "$tests/mm/vm_util.c" -c -o vm_util.o
build "$tests/mm/thp_settings.c" -c -o thp_settings.o
for name in cow madv_populate map_fixed_noreplace map_populate mdwe_test memfd_secret mkdirty \
	mlock-random-test mlock2-tests mrelease_test mremap_dontunmap mremap_test mseal_test \
	on-fault-limit seal_elf; do
	build "$tests/mm/$name.c" vm_util.o thp_settings.o "$ROOT/usr/lib/x86_64-linux-gnu/libcap.a" \
		-o "$ROOT/selftests/$name"
done
